if have_libtorch
  alias_target('bench-gpt', gpt_example)
endif
