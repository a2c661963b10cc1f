// The driver calls that are recorded, and how the library in front of the driver hands them to a recorder.
//
// Every argument of these calls is an integer or a pointer, and takes one register or stack slot on x86-64 and
// AArch64. So one signature forwards them all, and a call is described by what it does and which argument it does it
// to.
#pragma once

#include <cstdint>

namespace hangsafe::recorder {

using Word = uintptr_t;
using Function = int (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

enum class Role : uint8_t {
  launch,     // `at` is the stream here, and in all that follow down to `query_stream`.
  launch_ex,  // The stream is in a CUlaunchConfig.
  launch_graph,
  host_function,
  stream_callback,
  wait_for_value,
  wait_for_event,
  record_event,
  copy,
  sync_stream,
  destroy_stream,
  begin_capture,
  end_capture,
  query_stream,
  create_stream,
  sync_event,
  query_event,
  destroy_event,
  sync_context,  // `at` is the context, if it is not the current one.
  may_block,     // It waits for every stream, or may.
  get_function,
  load_kernel,  // The first call about the kernel at `at` may load its module.
  unload,
  destroy_context,
  release_device,
  reset_device,
  set_graph,  // Sets the graph that the first argument points to from the one at `at`, or to an empty one.
  update_graph,
  add_child_graph,
  add_graph_node,  // `at` is a CUgraphNodeParams.
  destroy_graph,
};

inline constexpr int kNone = -1;

struct Call {
  const char* name;  // As cuGetProcAddress knows it.
  int version;       // The CUDA version at which it took this signature.
  Role role;
  int at;
  const char* words;  // For reports.
  bool per_thread;    // Its null stream is the calling thread's own.
};

struct Arguments {
  Word at[11];

  int pass_to(Function function) const {
    return function(at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10]);
  }
};

// NCCL's ncclProfiler_v5_t.
struct NcclProfiler {
  const char* name;
  int (*init)(void** context, uint64_t id, int* events, const char* name, int hosts, int size, int rank, void* log);
  int (*start_event)(void* context, void** handle, const void* event);
  int (*stop_event)(void* handle);
  int (*record_state)(void* handle, int state, void* details);
  int (*finalize)(void* context);
};

// The job's hangsafe may be another release than its watcher's, so a change to the types above needs a new symbol.
struct EntryPoints {
  bool (*attach)(void* driver);  // Any thread may call it, again too.
  int (*intercept)(const Call& call, Function real, Arguments& arguments);
  NcclProfiler nccl;
};
#define HANGSAFE_ENTRY_POINTS hangsafe_recorder_1

}  // namespace hangsafe::recorder

// ONE(symbol, name, version, role, at, words) is a call. TWO(..., suffix) also has a per-thread variant. Both are in
// every driver since CUDA 12.0. NEWER may be missing, so it is not exported and only cuGetProcAddress gives it out.
// clang-format off
#define HANGSAFE_CALLS(ONE, TWO, NEWER) \
  TWO(cuLaunchKernel, cuLaunchKernel, 7000, launch, 8, "kernel launch", _ptsz) \
  TWO(cuLaunchCooperativeKernel, cuLaunchCooperativeKernel, 9000, launch, 8, "kernel launch", _ptsz) \
  TWO(cuLaunchKernelEx, cuLaunchKernelEx, 11060, launch_ex, kNone, "kernel launch", _ptsz) \
  TWO(cuGraphLaunch, cuGraphLaunch, 10000, launch_graph, 1, "graph launch", _ptsz) \
  TWO(cuLaunchHostFunc, cuLaunchHostFunc, 10000, host_function, 0, "kernel launch", _ptsz) \
  TWO(cuStreamAddCallback, cuStreamAddCallback, 7000, stream_callback, 0, "kernel launch", _ptsz) \
  TWO(cuStreamWaitValue32_v2, cuStreamWaitValue32, 11070, wait_for_value, 0, "kernel launch", _ptsz) \
  TWO(cuStreamWaitValue64_v2, cuStreamWaitValue64, 11070, wait_for_value, 0, "kernel launch", _ptsz) \
  TWO(cuStreamBatchMemOp_v2, cuStreamBatchMemOp, 11070, wait_for_value, 0, "kernel launch", _ptsz) \
  TWO(cuStreamWaitEvent, cuStreamWaitEvent, 7000, wait_for_event, 0, "kernel launch", _ptsz) \
  TWO(cuEventRecord, cuEventRecord, 7000, record_event, 1, "kernel launch", _ptsz) \
  TWO(cuEventRecordWithFlags, cuEventRecordWithFlags, 11010, record_event, 1, "kernel launch", _ptsz) \
  TWO(cuMemcpy, cuMemcpy, 7000, copy, kNone, "cudaMemcpy", _ptds) \
  TWO(cuMemcpyHtoD_v2, cuMemcpyHtoD, 7000, copy, kNone, "cudaMemcpy", _ptds) \
  TWO(cuMemcpyDtoH_v2, cuMemcpyDtoH, 7000, copy, kNone, "cudaMemcpy", _ptds) \
  TWO(cuMemcpyDtoD_v2, cuMemcpyDtoD, 7000, copy, kNone, "cudaMemcpy", _ptds) \
  TWO(cuMemcpyPeer, cuMemcpyPeer, 7000, copy, kNone, "cudaMemcpyPeer", _ptds) \
  TWO(cuMemcpy2D_v2, cuMemcpy2D, 7000, copy, kNone, "cudaMemcpy2D", _ptds) \
  TWO(cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned, 7000, copy, kNone, "cudaMemcpy2D", _ptds) \
  TWO(cuMemcpy3D_v2, cuMemcpy3D, 7000, copy, kNone, "cudaMemcpy3D", _ptds) \
  TWO(cuMemcpy3DPeer, cuMemcpy3DPeer, 7000, copy, kNone, "cudaMemcpy3DPeer", _ptds) \
  TWO(cuMemcpyAsync, cuMemcpyAsync, 7000, copy, 3, "cudaMemcpyAsync", _ptsz) \
  TWO(cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync, 7000, copy, 3, "cudaMemcpyAsync", _ptsz) \
  TWO(cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync, 7000, copy, 3, "cudaMemcpyAsync", _ptsz) \
  TWO(cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync, 7000, copy, 3, "cudaMemcpyAsync", _ptsz) \
  TWO(cuMemcpyPeerAsync, cuMemcpyPeerAsync, 7000, copy, 5, "cudaMemcpyPeerAsync", _ptsz) \
  TWO(cuMemcpy2DAsync_v2, cuMemcpy2DAsync, 7000, copy, 1, "cudaMemcpy2DAsync", _ptsz) \
  TWO(cuMemcpy3DAsync_v2, cuMemcpy3DAsync, 7000, copy, 1, "cudaMemcpy3DAsync", _ptsz) \
  TWO(cuMemcpy3DPeerAsync, cuMemcpy3DPeerAsync, 7000, copy, 1, "cudaMemcpy3DPeerAsync", _ptsz) \
  TWO(cuMemsetD8_v2, cuMemsetD8, 7000, copy, kNone, "cudaMemset", _ptds) \
  TWO(cuMemsetD16_v2, cuMemsetD16, 7000, copy, kNone, "cudaMemset", _ptds) \
  TWO(cuMemsetD32_v2, cuMemsetD32, 7000, copy, kNone, "cudaMemset", _ptds) \
  TWO(cuMemsetD2D8_v2, cuMemsetD2D8, 7000, copy, kNone, "cudaMemset", _ptds) \
  TWO(cuMemsetD8Async, cuMemsetD8Async, 7000, copy, 3, "cudaMemsetAsync", _ptsz) \
  TWO(cuMemsetD16Async, cuMemsetD16Async, 7000, copy, 3, "cudaMemsetAsync", _ptsz) \
  TWO(cuMemsetD32Async, cuMemsetD32Async, 7000, copy, 3, "cudaMemsetAsync", _ptsz) \
  TWO(cuMemsetD2D8Async, cuMemsetD2D8Async, 7000, copy, 5, "cudaMemsetAsync", _ptsz) \
  TWO(cuStreamSynchronize, cuStreamSynchronize, 7000, sync_stream, 0, "cudaStreamSynchronize", _ptsz) \
  TWO(cuStreamQuery, cuStreamQuery, 7000, query_stream, 0, "", _ptsz) \
  TWO(cuStreamBeginCapture_v2, cuStreamBeginCapture, 10010, begin_capture, 0, "", _ptsz) \
  TWO(cuStreamEndCapture, cuStreamEndCapture, 10000, end_capture, 0, "", _ptsz) \
  TWO(cuGraphInstantiateWithParams, cuGraphInstantiateWithParams, 12000, set_graph, 1, "", _ptsz) \
  ONE(cuStreamCreate, cuStreamCreate, 2000, create_stream, kNone, "") \
  ONE(cuStreamCreateWithPriority, cuStreamCreateWithPriority, 5050, create_stream, kNone, "") \
  ONE(cuStreamDestroy_v2, cuStreamDestroy, 4000, destroy_stream, 0, "") \
  ONE(cuEventSynchronize, cuEventSynchronize, 2000, sync_event, kNone, "cudaEventSynchronize") \
  ONE(cuEventQuery, cuEventQuery, 2000, query_event, kNone, "") \
  ONE(cuEventDestroy_v2, cuEventDestroy, 4000, destroy_event, kNone, "") \
  ONE(cuCtxSynchronize, cuCtxSynchronize, 2000, sync_context, kNone, "cudaDeviceSynchronize") \
  ONE(cuMemFree_v2, cuMemFree, 3020, may_block, kNone, "cudaFree") \
  ONE(cuMemFreeHost, cuMemFreeHost, 2000, may_block, kNone, "cudaFreeHost") \
  ONE(cuMemUnmap, cuMemUnmap, 10020, may_block, kNone, "cudaFree") \
  ONE(cuArrayDestroy, cuArrayDestroy, 2000, may_block, kNone, "cudaFreeArray") \
  ONE(cuIpcCloseMemHandle, cuIpcCloseMemHandle, 4010, may_block, kNone, "cudaIpcCloseMemHandle") \
  ONE(cuMemHostUnregister, cuMemHostUnregister, 4000, may_block, kNone, "cudaHostUnregister") \
  ONE(cuMemAlloc_v2, cuMemAlloc, 3020, may_block, kNone, "cudaMalloc") \
  ONE(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, may_block, kNone, "cudaMallocPitch") \
  ONE(cuMemAllocManaged, cuMemAllocManaged, 6000, may_block, kNone, "cudaMallocManaged") \
  ONE(cuMemAllocHost_v2, cuMemAllocHost, 3020, may_block, kNone, "cudaMallocHost") \
  ONE(cuMemHostAlloc, cuMemHostAlloc, 2020, may_block, kNone, "cudaHostAlloc") \
  ONE(cuMemHostRegister_v2, cuMemHostRegister, 6050, may_block, kNone, "cudaHostRegister") \
  ONE(cuCtxSetLimit, cuCtxSetLimit, 3010, may_block, kNone, "cudaDeviceSetLimit") \
  ONE(cuModuleLoad, cuModuleLoad, 2000, may_block, kNone, "module load") \
  ONE(cuModuleLoadData, cuModuleLoadData, 2000, may_block, kNone, "module load") \
  ONE(cuModuleLoadDataEx, cuModuleLoadDataEx, 2010, may_block, kNone, "module load") \
  ONE(cuModuleLoadFatBinary, cuModuleLoadFatBinary, 2000, may_block, kNone, "module load") \
  ONE(cuLibraryLoadData, cuLibraryLoadData, 12000, may_block, kNone, "module load") \
  ONE(cuLibraryLoadFromFile, cuLibraryLoadFromFile, 12000, may_block, kNone, "module load") \
  ONE(cuLibraryGetModule, cuLibraryGetModule, 12000, may_block, kNone, "module load") \
  ONE(cuLibraryGetKernel, cuLibraryGetKernel, 12000, may_block, kNone, "module load") \
  ONE(cuLibraryGetGlobal, cuLibraryGetGlobal, 12000, may_block, kNone, "module load") \
  ONE(cuModuleGetGlobal_v2, cuModuleGetGlobal, 3020, may_block, kNone, "module load") \
  ONE(cuModuleGetFunction, cuModuleGetFunction, 2000, get_function, kNone, "module load") \
  ONE(cuKernelGetFunction, cuKernelGetFunction, 12000, get_function, kNone, "module load") \
  ONE(cuFuncGetAttribute, cuFuncGetAttribute, 2020, load_kernel, 2, "module load") \
  ONE(cuFuncSetAttribute, cuFuncSetAttribute, 9000, load_kernel, 0, "module load") \
  ONE(cuFuncSetCacheConfig, cuFuncSetCacheConfig, 3000, load_kernel, 0, "module load") \
  ONE(cuKernelGetAttribute, cuKernelGetAttribute, 12000, load_kernel, 2, "module load") \
  ONE(cuKernelSetAttribute, cuKernelSetAttribute, 12000, load_kernel, 2, "module load") \
  ONE(cuOccupancyMaxActiveClusters, cuOccupancyMaxActiveClusters, 11070, load_kernel, 1, "module load") \
  ONE(cuOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor, \
      6050, load_kernel, 1, "module load") \
  ONE(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, \
      7000, load_kernel, 1, "module load") \
  ONE(cuModuleUnload, cuModuleUnload, 2000, unload, kNone, "module unload") \
  ONE(cuLibraryUnload, cuLibraryUnload, 12000, unload, kNone, "module unload") \
  ONE(cuCtxDestroy_v2, cuCtxDestroy, 4000, destroy_context, kNone, "cuCtxDestroy") \
  ONE(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, release_device, kNone, "CUDA's shutdown") \
  ONE(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, reset_device, kNone, "cudaDeviceReset") \
  ONE(cuGraphCreate, cuGraphCreate, 10000, set_graph, kNone, "") \
  ONE(cuGraphClone, cuGraphClone, 10000, set_graph, 1, "") \
  ONE(cuGraphInstantiate_v2, cuGraphInstantiate, 11000, set_graph, 1, "") \
  ONE(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, set_graph, 1, "") \
  ONE(cuGraphExecUpdate_v2, cuGraphExecUpdate, 12000, update_graph, 1, "") \
  ONE(cuGraphAddChildGraphNode, cuGraphAddChildGraphNode, 10000, add_child_graph, 4, "") \
  ONE(cuGraphDestroy, cuGraphDestroy, 10000, destroy_graph, kNone, "") \
  ONE(cuGraphExecDestroy, cuGraphExecDestroy, 10000, destroy_graph, kNone, "") \
  NEWER(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, sync_context, 0, "cudaDeviceSynchronize", false) \
  NEWER(cuFuncLoad, cuFuncLoad, 12040, load_kernel, 0, "module load", false) \
  NEWER(cuMemcpyBatchAsync, cuMemcpyBatchAsync, 12080, copy, 8, "cudaMemcpyBatchAsync", false) \
  NEWER(cuMemcpyBatchAsync_ptsz, cuMemcpyBatchAsync, 12080, copy, 8, "cudaMemcpyBatchAsync", true) \
  NEWER(cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync, 13000, copy, 7, "cudaMemcpyBatchAsync", false) \
  NEWER(cuMemcpyBatchAsync_v2_ptsz, cuMemcpyBatchAsync, 13000, copy, 7, "cudaMemcpyBatchAsync", true) \
  NEWER(cuGraphAddNode, cuGraphAddNode, 12020, add_graph_node, 4, "", false) \
  NEWER(cuGraphAddNode_v2, cuGraphAddNode, 12030, add_graph_node, 5, "", false) \
  NEWER(cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph, 12030, begin_capture, 0, "to a graph", false) \
  NEWER(cuStreamBeginCaptureToGraph_ptsz, cuStreamBeginCaptureToGraph, 12030, begin_capture, 0, "to a graph", true)
// clang-format on
