"""Chat templates in the styles that models have. It imports nothing, so that transformers' side can read it too."""

TEMPLATES = {
    "turns": """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content.replace('/quiet', '') }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""",
    "instructions": """{{- bos_token }}
{%- set system = messages[0]['content'] + '\\n\\n' if messages[0]['role'] == 'system' else '' %}
{%- for message in messages if message.role != 'system' %}
    {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {%- if message.role == 'user' %}[INST] {{ system * loop.first + message.content | trim }} [/INST]
    {%- else %} {{ message.content + eos_token }}{% endif %}
{%- endfor %}""",
    "roles": """{% for message in messages %}
  {% if message.role == 'assistant' %}
{% generation %}{{ '<|assistant|>\\n' + message.content + eos_token }}{% endgeneration %}
  {% else %}
{{ '<|' + message.role + '|>\\n' + message.content + eos_token }}
  {% endif %}
{% endfor %}
""",
    "records": """{%- set last = namespace(question=none) %}
Year {{ strftime_now('%Y') | length }}, tools {{ tools is none }}
{% for message in messages[::-1] %}
  {%- if message.role != 'user' %}{% continue %}{% endif %}{% set last.question = message %}{% break %}
{%- endfor %}{{ messages[:-1] | tojson(indent=1) }}{{ last.question | tojson }}""",
}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": ' Is 2 < 3 & "é" a letter?\n'},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "{{ Why }}? 🙂"},
]
