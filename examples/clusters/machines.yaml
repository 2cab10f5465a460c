# Your own machines, over SSH. See docs/machines.md.
cluster_name: lab
provider:
  type: local
  head_ip: {ip: 10.0.0.1, resources: {CPU: 0}}
  worker_ips:
    - 10.0.0.2
    - {ip: 10.0.0.3, labels: {disk: ssd}}
    - {ip: gpu-box, labels: {room: basement}, resources: {CPU: 12}}
  python: ~/env/bin/python
auth:
  ssh_user: ada
  ssh_private_key: ~/.ssh/lab
min_workers: 1
idle_timeout_minutes: 10
setup_commands:
  - python3 -m venv ~/env
  - ~/env/bin/pip install /shared/wheels/shoal-*.whl
