# PIQA's validation split (Bisk et al., 2020), as its authors publish it, under the working folder.
task: piqa_local
custom_dataset: !function piqa.read
dataset_kwargs:
  items: piqa/valid.jsonl
  labels: piqa/valid-labels.lst
validation_split: validation
output_type: multiple_choice
doc_to_text: "Question: {{goal}}\nAnswer:"
doc_to_choice: "{{[sol1, sol2]}}"
doc_to_target: label
metric_list: [{metric: acc, aggregation: mean}, {metric: acc_norm, aggregation: mean}]
