"""Where and how long jobs are kept."""

from gpulb.core.section import Section
from gpulb.core.values import FilePath


class JobsConfig(Section):
    dir: FilePath
