# The job of this run. Settings that are not listed have their defaults.
# `fastgrpo eval`, `chat`, `compare` and `train` read it when they are given this folder.
model: /HERE/base
logging_steps: 1.0
save_steps: 50.0
per_device_eval_batch_size: 64
report_to:
- none
learning_rate: 0.003
data: /HERE/sums.csv
eval_share: 0.25
system_prompt: add.
lora_rank: 4
num_generations: 4
per_device_train_batch_size: 8
max_completion_length: 6
max_seq_length: 64
reward:
- /HERE/task.py:checksum
- name: length_penalty
  max_tokens: 24
warm_start_data: /HERE/sums.csv
warm_start_steps: 4
warm_start_learning_rate: 0.03
max_staleness: 2
flat_group_retries: 1
max_steps: 20
eval_steps: 2.0
early_stopping_patience: 3
seed: 2
