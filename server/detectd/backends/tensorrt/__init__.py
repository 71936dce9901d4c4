"""The GPU backend: `build` turns a model into a `Program`, and `backend` runs one."""
