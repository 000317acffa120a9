"""The messages and service stubs generated from protos/splitserve/v1, under one name."""

from splitserve.v1.context_phase_pb2 import (
    CacheGroup,
    ContextIdentity,
    ContextPhaseParams,
    DataTransceiverState,
    Fingerprint,
)
from splitserve.v1.inputs_pb2 import LoraConfig, MropeConfig, MultimodalHash, MultimodalInput, PromptTuningConfig
from splitserve.v1.request_pb2 import (
    AdditionalModelOutput,
    ChatMessage,
    GuidedDecodingParams,
    KvCacheRetentionConfig,
    OutputConfig,
    Request,
    RequestType,
    TokenRangeRetentionConfig,
    Tokens,
)
from splitserve.v1.result_pb2 import (
    AdditionalOutput,
    Beam,
    FinishReason,
    KvCacheMetrics,
    RequestPerfMetrics,
    Result,
    SpeculativeDecodingMetrics,
    TopLogProbs,
    Usage,
)
from splitserve.v1.sampling_pb2 import SamplingConfig
from splitserve.v1.service_pb2 import CancelRequest, CancelResponse, GetModelInfoRequest, ModelInfo
from splitserve.v1.service_pb2_grpc import ContextServiceStub, GenerationServiceStub
from splitserve.v1.speculation_pb2 import EagleConfig, EaglePath, ExternalDraftTokensConfig, LookaheadConfig
from splitserve.v1.tensor_pb2 import DataType, Tensor
from splitserve.v1.transfer_pb2 import (
    ContextStatus,
    GetStatusRequest,
    KvFrame,
    Range,
    ReleaseLeaseRequest,
    ReleaseLeaseResponse,
    TransferRequest,
    TransferResponse,
    WantedKv,
)
from splitserve.v1.transfer_pb2_grpc import KvTransferServiceStub

__all__ = [
    "AdditionalModelOutput",
    "AdditionalOutput",
    "Beam",
    "CacheGroup",
    "CancelRequest",
    "CancelResponse",
    "ChatMessage",
    "ContextIdentity",
    "ContextPhaseParams",
    "ContextServiceStub",
    "ContextStatus",
    "DataTransceiverState",
    "DataType",
    "EagleConfig",
    "EaglePath",
    "ExternalDraftTokensConfig",
    "Fingerprint",
    "FinishReason",
    "GenerationServiceStub",
    "GetModelInfoRequest",
    "GetStatusRequest",
    "GuidedDecodingParams",
    "KvCacheMetrics",
    "KvCacheRetentionConfig",
    "KvFrame",
    "KvTransferServiceStub",
    "LookaheadConfig",
    "LoraConfig",
    "ModelInfo",
    "MropeConfig",
    "MultimodalHash",
    "MultimodalInput",
    "OutputConfig",
    "PromptTuningConfig",
    "Range",
    "ReleaseLeaseRequest",
    "ReleaseLeaseResponse",
    "Request",
    "RequestPerfMetrics",
    "RequestType",
    "Result",
    "SamplingConfig",
    "SpeculativeDecodingMetrics",
    "Tensor",
    "TokenRangeRetentionConfig",
    "Tokens",
    "TopLogProbs",
    "TransferRequest",
    "TransferResponse",
    "Usage",
    "WantedKv",
]
