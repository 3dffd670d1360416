model_name_or_path: base
dataset_name: data
output_dir: adapter

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: all-linear

learning_rate: 1.0e-3
max_steps: 8
per_device_train_batch_size: 2
save_strategy: "no"
report_to: none

# For a CPU.
use_cpu: true
dtype: float32
bf16: false
gradient_checkpointing: false
