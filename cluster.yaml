# A Ray cluster on AWS: a CPU head, and spot GPU workers that come and go with the work. See docs/clusters.md.
#   ray up cluster.yaml          from this directory, after making the two instance profiles
#   ray dashboard cluster.yaml   a tunnel, through which `ray job submit` reaches the head
cluster_name: raypipe
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  # One zone, because gradients between zones are slower and charged for. Change it if it lacks spot capacity.
  availability_zone: us-west-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the drivers, and no training
    node_config:
      InstanceType: m7i.xlarge
      # It provides the NVIDIA driver, which must be 580 or newer. Put the image's own id here to fix its version too.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: raypipe-head}
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *image
      IamInstanceProfile: {Name: raypipe-worker}
      InstanceMarketOptions: {MarketType: spot}
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

file_mounts:
  ~/raypipe/pyproject.toml: ./pyproject.toml
  ~/raypipe/requirements.lock: ./requirements.lock
  ~/raypipe/README.md: ./README.md
  ~/raypipe/LICENSE: ./LICENSE
  ~/raypipe/raypipe: ./raypipe
rsync_exclude: ["**/__pycache__"]

# Every package, Ray included, has the version in requirements.lock. Ray needs the same Python patch release on every
# node, and the version of uv determines which one is downloaded.
setup_commands:
  - test -x ~/.local/bin/uv || (sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y pipx && pipx install uv==0.14.1)
  - test -x ~/venv/bin/python3.14 || ~/.local/bin/uv venv --clear --seed --managed-python --python 3.14 ~/venv
  - ~/.local/bin/uv pip install --python ~/venv --compile-bytecode --reinstall-package raypipe --constraint ~/raypipe/requirements.lock ~/raypipe
  # Jobs inherit this PATH from `ray start`, so `#!/usr/bin/env python3` finds the environment's interpreter.
  - grep -qF 'PATH=$HOME/venv/bin' ~/.bashrc || echo 'export PATH=$HOME/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
  # On EC2's two-minute notice, this drains the node, and training saves a checkpoint.
  - setsid --fork python -m raypipe.distributed.spot_monitor $RAY_HEAD_IP:6379 </dev/null >>/tmp/raypipe-spot-monitor.log 2>&1
