"""The interfaces of other operator libraries, served by `tokenmill.ops`."""
