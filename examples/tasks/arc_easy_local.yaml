# ARC-Easy's test split (Clark et al., 2018), as rows of query, choices and gold, under the working folder.
task: arc_easy_local
dataset_path: json
dataset_kwargs:
  data_files: {test: arc/arc_easy.jsonl}
test_split: test
output_type: multiple_choice
doc_to_text: "{{query}}\nAnswer:"
doc_to_choice: choices
doc_to_target: gold
metric_list: [{metric: acc, aggregation: mean}, {metric: acc_norm, aggregation: mean}]
