"""Item vectors for one release and one catalogue, on disk and in Milvus."""
