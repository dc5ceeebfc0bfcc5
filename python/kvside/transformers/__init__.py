"""Saves and restores a prompt's cache for a decoder of Hugging Face transformers.

prompts = PromptCache(client, model)
past = prompts.restore(input_ids)
output = model.generate(input_ids, past_key_values=past)
prompts.save(output, past)
"""

from .prompts import PromptCache, Tokens

__all__ = ["PromptCache", "Tokens"]
