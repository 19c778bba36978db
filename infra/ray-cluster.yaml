# A cluster on AWS for Ray's own launcher. The machines need NVIDIA's driver and Docker. This prints the ImageId of AWS's
# Ubuntu that has both, for your region:
#   aws ssm get-parameter --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
# Put in that, your account, your region and your instance profile, then:
#   ray get-auth-token --generate
#   ray up infra/ray-cluster.yaml
#   ray dashboard infra/ray-cluster.yaml   # forwards the Jobs API to http://localhost:8265
cluster_name: sagepipe
max_workers: &gpus 2  # the number of GPUs
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1

auth:
  ssh_user: ubuntu

docker:
  image: 111122223333.dkr.ecr.us-east-1.amazonaws.com/sagepipe:cuda
  container_name: sagepipe

initialization_commands:  # on each machine, before it pulls the image
  - >-
    aws ecr get-login-password --region us-east-1
    | docker login --username AWS --password-stdin 111122223333.dkr.ecr.us-east-1.amazonaws.com

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head drives, and the GPU machines work
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &machine ami-0123456789abcdef0
      # It may use the bucket and pull from the registry. The head's must also start machines.
      IamInstanceProfile: &profile {Name: sagepipe}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: *gpus
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *machine
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

setup_commands: []
head_setup_commands: []  # the image has boto3, in a version that s3fs allows
head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
