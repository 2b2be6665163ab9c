"""Fields of OpenAI, vLLM and llama-server that would change the answer, and that this server does not honour."""

from ..schemas import Unsupported

UNSUPPORTED: Unsupported = {
    # OpenAI
    "audio": [],
    "function_call": ["none"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "web_search_options": [],
    # Honoured by one route, and so found here only by the others
    "add_special_tokens": [False],
    "continue_final_message": [False],
    "echo": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    # vLLM
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "documents": [[]],
    "guided_whitespace_pattern": [],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logits_processors": [[]],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "structural_tag": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    # Inside vLLM's structured_outputs
    "disable_additional_properties": [False],
    "whitespace_pattern": [],
    # llama-server
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "lora": [[]],
    "mirostat": [0],
    "n_cmpl": [1],
    "n_probs": [0],
    "parse_special": [True],
    "post_sampling_probs": [False],
    "repeat_last_n": [-1],
    "samplers": [],
    "t_max_predict_ms": [-1, 0],
    "top_n_sigma": [-1],
    "typical_p": [1],
    "xtc_probability": [0],
}
