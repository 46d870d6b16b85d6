"""The race checks. They watch accesses and synchronisation, and never change a value."""
