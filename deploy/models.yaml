# Several models behind one endpoint. See docs/several-models.md.
#
# Serve restarts all of an application when its args change. So each model has an application of
# its own, and `serve deploy deploy/models.yaml` touches only those that were edited.

proxy_location: EveryNode

http_options:
  host: 0.0.0.0  # /admin is closed until the nodes have KVMESH_ADMIN_KEY
  port: 8000

applications:
  # The endpoint: only gateways. Its args are the settings that all models share.
  - name: kvmesh
    route_prefix: /
    import_path: kvmesh:build_app
    args:
      models: []
      gateways: 2

  - name: small
    route_prefix: null
    import_path: kvmesh:build_model
    args:
      endpoint: kvmesh
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      served_model_name: small
      enable_lora: true

  - name: large
    route_prefix: null
    import_path: kvmesh:build_model
    args:
      endpoint: kvmesh
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      served_model_name: large
      min_replicas: 0
      max_replicas: 2
