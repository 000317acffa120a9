version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Prefill and Generate share Request and Result, the names of TensorRT-LLM's executor.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
