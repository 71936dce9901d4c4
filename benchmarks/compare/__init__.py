"""detectd and other servers, one after another under the same load. See `__main__`."""
