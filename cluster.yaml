# A Ray cluster on AWS: `ray up cluster.yaml`, from the root of this repository.
# First create the two instance profiles, as docs/cloud.md shows. This file has not been launched in a cloud.
cluster_name: raydata-loaders
max_workers: 20
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  head_image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray
  pull_before_run: true
  run_options:
    # Tasks fill one node before the next, so that the others fall idle and are removed.
    - --env=RAY_scheduler_spread_threshold=1
    - --env=RAY_scheduler_top_k_fraction=0
    # Or each rank would tell the head of every task that it submits.
    - --env=RAY_enable_timeline=0
    # A node that offers no CPUs, as a trainer's, would move blocks with only two threads.
    - --env=RAY_object_manager_rpc_threads_num=8

head_node_type: head

# A data task asks for a CPU, and only the preprocessing nodes offer any to Ray. A trainer asks for a GPU
# alone, so it has all the cores of its node to itself.
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image has a GPU driver that is too old for torch's CUDA 13. This is AWS's current one, with Docker.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # The head starts the workers, so it must be allowed to pass them their role. Ray's default profile is not.
      IamInstanceProfile: {Name: raydata-loaders-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  preprocessing:
    min_workers: 1
    max_workers: 16
    resources: {CPU: 16}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-cpu
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: &profile {Name: raydata-loaders-worker}
      BlockDeviceMappings: *disk
  training:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 0, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

# Only what pip needs, so that keys and data in the checkout stay on this machine. A job brings its own code.
file_mounts:
  /tmp/raydata-loaders/raydata_loaders: raydata_loaders
  /tmp/raydata-loaders/pyproject.toml: pyproject.toml
  /tmp/raydata-loaders/requirements.txt: requirements.txt
  /tmp/raydata-loaders/README.md: README.md
rsync_exclude: ["**/.env*", "**/__pycache__"]

# From a copy, because the mount may not be writable and a build writes beside its source.
setup_commands:
  - rm -rf ~/raydata-loaders && cp -r /tmp/raydata-loaders ~/raydata-loaders
  - cd ~/raydata-loaders && pip install -c requirements.txt ".[all]"

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076 --metrics-export-port=8080 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --metrics-export-port=8080
