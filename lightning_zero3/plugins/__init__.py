"""The adapters that Lightning sees. Only this folder knows Lightning."""
