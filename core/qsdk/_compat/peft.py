"""peft's private names. Importing this does not import it."""

CREATE_LAYER = "_create_and_replace"  # each method's own; it puts one adapter on one layer
UNLOAD = "_unload_and_optionally_merge"
ACTIVATE_PARAMETER_LORA = "_activate_lora"  # a context in which the wrapped module's parameter has the adapter added
