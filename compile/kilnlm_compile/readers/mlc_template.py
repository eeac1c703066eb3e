"""Writes MLC LLM's record of a conversation format as a Jinja chat template."""

import json

from kilnlm_compile.config import Config

# What `Conversation.as_prompt` does. A system message replaces the default one.
BODY = """\
{%- set own = messages and messages[0].role == "system" -%}
{%- set system = system_template.replace("{system_message}", messages[0].content if own else system_message) -%}
{{- prefix + system -}}
{%- set turns = messages[1:] if own else messages -%}
{%- for message in turns -%}
  {%- if message.role not in roles -%}{{ raise_exception("This model has no role " + message.role) }}{%- endif -%}
  {%- if not (loop.first and system and not role_after_system) -%}{{ roles[message.role] + content_sep }}{%- endif -%}
  {%- set text = message.content -%}
  {%- if strip_reasoning and message.role == "assistant" and "</think>" in text
      and turns[loop.index:] | selectattr("role", "equalto", "user") | list | length -%}
    {%- set text = text.split("</think>")[-1].lstrip("\\n") -%}
  {%- endif -%}
  {%- set slot = "{" + message.role + "_message}" -%}
  {{- (role_templates[message.role] if message.role in role_templates else slot).replace(slot, text) -}}
  {{- assistant_sep if message.role == "assistant" else user_sep -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ roles.assistant + empty_sep }}{%- endif -%}
"""
# Stands for a list of functions, which only MLC's own server fills in.
FUNCTIONS = "{function_string}"


def jinja_template(conversation: Config, token_texts: dict[int, str]) -> str:
    """`token_texts` are the tokenizer's added tokens."""
    separators = conversation.get("seps", list[str])
    if len(separators) not in (1, 2):
        raise conversation.error("seps", "should hold one separator or two")
    prefix = conversation.get("system_prefix_token_ids", list[int], [])
    if not all(token_id in token_texts for token_id in prefix):
        raise conversation.error("system_prefix_token_ids", f"is {prefix}, and they are not all control tokens")
    templates = conversation.get("role_templates", dict[str, str], {})
    variables = {
        "prefix": "".join(token_texts[token_id] for token_id in prefix),
        "system_template": conversation.get("system_template", str, "{system_message}").replace(FUNCTIONS, ""),
        "system_message": conversation.get("system_message", str, ""),
        "role_after_system": conversation.get("add_role_after_system_message", bool, True),
        "strip_reasoning": conversation.get("strip_reasoning_in_history", bool, False),
        "roles": conversation.get("roles", dict[str, str]),
        "role_templates": {role: text.replace(FUNCTIONS, "") for role, text in templates.items()},
        "content_sep": conversation.get("role_content_sep", str, ""),
        "empty_sep": conversation.get("role_empty_sep", str, ""),
        "user_sep": separators[0],
        "assistant_sep": separators[-1],
    }
    lines = [f"{{#- stop: {json.dumps(conversation.get('stop_str', list[str], []))} -#}}"]
    lines += [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in variables.items()]
    return "\n".join([*lines, BODY])
