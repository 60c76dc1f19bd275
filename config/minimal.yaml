backends:
  - http://gpu-1:8000
  - http://gpu-2:8000
