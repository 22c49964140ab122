# SmolLM2-360M finds the greatest common divisor of two numbers up to 60. It runs on a CPU.
#
#     pip install ".[reasoning-gym]"
#     fastgrpo train --config examples/gcd.yaml
#
# The task and its scorer are reasoning-gym's. docs/performance.md has the result.
model: HuggingFaceTB/SmolLM2-360M-Instruct
load_in_4bit: false
data: "reasoning-gym:gcd:max_value=60,size=1000"
system_prompt: You are a calculator. Output only a number.
max_steps: 30
max_completion_length: 8
num_generations_eval: 1
output_dir: outputs/gcd
overwrite_output_dir: true
