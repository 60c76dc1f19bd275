"""The data path: client connections, backend connections and the exchange between them."""
