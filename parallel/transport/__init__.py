"""How ranks find each other, exchange packets, and learn that a peer has failed."""
