# A large expert model on two nodes of eight GPUs each:
#
#   serve deploy deploy/two-nodes.yaml
#
# Each node is one stage, and holds half of the layers. Its eight ranks share attention by head, and
# each has 32 of a layer's 256 experts. Only activations cross between the nodes.
# `kvmesh check` with the same settings and `--gpu-size` says whether your cards have room.
# See docs/parallel.md. deploy/serve.yaml explains the keys and the HTTP settings.

proxy_location: EveryNode

http_options:
  host: 0.0.0.0  # set KVMESH_API_KEY on the nodes
  port: 8000

applications:
  - name: kvmesh
    route_prefix: /
    import_path: kvmesh:build_app
    args:
      model: deepseek-ai/DeepSeek-V3.1
      device: cuda
      pipeline_parallel_size: 2
      tensor_parallel_size: 8
      enable_expert_parallel: true
      max_model_len: 65536
      download_dir: /data/models  # shared by both nodes, so that the weights are downloaded once
      disk_cache: /data/kv
      disk_cache_size: 500GiB
      drain_timeout: 120
