# For Ray's cluster launcher on AWS: `ray up deploy/launcher.yaml`. See docs/deploying.md.

cluster_name: kvmesh
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: kvmesh:0.1.0  # built from deploy/Dockerfile; name it as pushed to your registry
  container_name: kvmesh
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536
    - --shm-size=8g
    - --env-file=/tmp/ray_tmp_mount/kvmesh/tmp/kvmesh.env  # where the host keeps the file below
  worker_run_options:
    - --env=NVIDIA_VISIBLE_DEVICES=all  # the launcher picks NVIDIA's runtime, but names no GPU

# Lines such as KVMESH_API_KEY=..., KVMESH_ADMIN_KEY=... and HF_TOKEN=...; the file may be empty.
file_mounts:
  /tmp/kvmesh.env: ~/.config/kvmesh.env

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # Ray's default has too old a driver. Name one of your region that has Docker, NVIDIA's
      # container toolkit and driver 580 or later, such as AWS's Deep Learning Base GPU AMI (Ubuntu).
      ImageId: &machine-image ami-00000000000000000
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150}
  gpu:
    # One is kept, so that `device: auto` finds a GPU. With 0, set `device: cuda` in serve.yaml.
    min_workers: 1
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *machine-image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300}

setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
