"""Milvus, Lite or a server."""
