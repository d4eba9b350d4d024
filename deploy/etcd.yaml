# For the etcd inside Milvus. Left alone it keeps every revision, and at its quota Milvus cannot start.
auto-compaction-mode: revision
auto-compaction-retention: "1000"
quota-backend-bytes: 4294967296
