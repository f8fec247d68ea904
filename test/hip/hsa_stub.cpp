// A GPU for AMD's real HIP library to drive, on a machine that has none.
//
// HIP reaches a GPU only through the HSA runtime. Loaded first, this library takes the place of the
// functions that HIP needs from it. Device memory is host memory, and a thread works through the
// queues as a command processor would, so the host has to wait as it does for a real card. That
// thread hands each kernel to a callback.

#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace {

using Status = hsa_status_t;
using Value = hsa_signal_value_t;
using Dispatch = hsa_kernel_dispatch_packet_t;
using RunKernel = void (*)(const char* name, const Dispatch* packet, bool is_cooperative);

constexpr Status kOk = HSA_STATUS_SUCCESS;
constexpr uint64_t kMemoryBytes = 1ull << 33;
constexpr uint32_t kTicksPerSecond = 1'000'000'000;
constexpr auto kPollInterval = std::chrono::microseconds(100);

enum Agent : uint64_t { kHost = 1, kGpu };
enum Pool : uint64_t { kFineGrained = 1, kKernelArguments, kCoarseGrained, kVram, kLds };

struct Card {
  std::string isa;  // such as gfx942:sramecc+:xnack-
  uint32_t compute_units;
  bool can_cooperate;
  RunKernel run_kernel;

  bool is_cdna() const { return isa.starts_with("gfx9"); }
};

struct Allocation {
  size_t bytes;
  Pool pool;
};

struct Queue {
  amd_queue_t descriptor{};
  std::vector<Dispatch> ring;
  std::atomic<uint64_t> written{0}, submitted{0}, read{0};
};

// The device thread calls a task again and again, until the task says that it is finished.
using Task = std::function<bool()>;

struct State {
  Card card;
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::list<Task> new_tasks;
};

// It is never destroyed, since the device thread runs until the process ends.
State& state = *new State;

template <typename Handle, typename Object>
Handle handle_of(Object* object) {
  return {reinterpret_cast<uint64_t>(object)};
}

template <typename T>
Status answer(void* result, T value) {
  std::memcpy(result, &value, sizeof value);
  return kOk;
}

Status answer_text(void* result, const std::string& text) {
  std::memcpy(result, text.c_str(), text.size() + 1);
  return kOk;
}

uint64_t ticks() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

amd_signal_t& fields(hsa_signal_t signal) { return *reinterpret_cast<amd_signal_t*>(signal.handle); }

std::atomic_ref<Value> value_of(hsa_signal_t signal) {
  return std::atomic_ref(const_cast<Value&>(fields(signal).value));
}

bool satisfies(hsa_signal_t signal, hsa_signal_condition_t condition, Value other) {
  const Value value = value_of(signal);
  switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ: return value == other;
    case HSA_SIGNAL_CONDITION_NE: return value != other;
    case HSA_SIGNAL_CONDITION_LT: return value < other;
    default: return value >= other;
  }
}

bool is_clear(hsa_signal_t signal) { return !signal.handle || value_of(signal) == 0; }

void complete(hsa_signal_t signal, uint64_t start) {
  if (!signal.handle) return;
  fields(signal).start_ts = start;
  fields(signal).end_ts = ticks();
  --value_of(signal);
}

void submit(Task task) {
  std::lock_guard lock(state.mutex);
  state.new_tasks.push_back(std::move(task));
}

void run_device() {
  for (std::list<Task> tasks;; std::this_thread::sleep_for(kPollInterval)) {
    {
      std::lock_guard lock(state.mutex);
      tasks.splice(tasks.end(), state.new_tasks);
    }
    tasks.remove_if([](Task& task) { return task(); });
  }
}

void dispatch(const Dispatch& packet, bool is_cooperative) {
  const auto& name = *reinterpret_cast<const std::string*>(packet.kernel_object);
  if (name == "__amd_rocclr_copyBuffer") {
    // HIP makes small copies with a kernel of its own.
    struct Arguments {
      const void* source;
      void* destination;
      uint64_t bytes;
    };
    const auto& copy = *static_cast<const Arguments*>(packet.kernarg_address);
    std::memcpy(copy.destination, copy.source, copy.bytes);
  } else {
    state.card.run_kernel(name.c_str(), &packet, is_cooperative);
  }
}

// Executes packets until the queue is empty, or a barrier has to wait for another queue.
void advance(Queue& queue) {
  while (queue.read < queue.submitted) {
    Dispatch& packet = queue.ring[queue.read % queue.ring.size()];
    const uint64_t start = ticks();
    const auto type = static_cast<uint8_t>(std::atomic_ref(packet.header).load());
    if (type == HSA_PACKET_TYPE_INVALID) return;
    if (type == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
      dispatch(packet, queue.descriptor.hsa_queue.type == HSA_QUEUE_TYPE_COOPERATIVE);
    } else if (type == HSA_PACKET_TYPE_BARRIER_AND) {
      const auto& barrier = reinterpret_cast<const hsa_barrier_and_packet_t&>(packet);
      if (!std::ranges::all_of(barrier.dep_signal, is_clear)) return;
    } else {
      const auto& barrier = reinterpret_cast<const hsa_amd_barrier_value_packet_t&>(packet);
      const auto condition = static_cast<hsa_signal_condition_t>(barrier.cond);
      if (barrier.signal.handle && !satisfies(barrier.signal, condition, barrier.value)) return;
    }
    const hsa_signal_t done = packet.completion_signal;
    packet.header = HSA_PACKET_TYPE_INVALID;
    ++queue.read;
    complete(done, start);
  }
}

Queue& queue_of(const hsa_queue_t* queue) {
  return *reinterpret_cast<Queue*>(const_cast<hsa_queue_t*>(queue));
}

}  // namespace

extern "C" {

// Call this once, before HIP starts.
void stub_install(const char* isa, uint32_t compute_units, bool can_cooperate, RunKernel run) {
  state.card = {isa, compute_units, can_cooperate, run};
  std::thread(run_device).detach();
}

size_t stub_vram_bytes() {
  std::lock_guard lock(state.mutex);
  size_t total = 0;
  for (const auto& [start, allocation] : state.allocations) {
    if (allocation.pool == kVram) total += allocation.bytes;
  }
  return total;
}

// The system and its two agents.

Status hsa_init() { return kOk; }
Status hsa_shut_down() { return kOk; }

Status hsa_system_get_info(hsa_system_info_t what, void* result) {
  switch (what) {
    case HSA_SYSTEM_INFO_TIMESTAMP: return answer(result, ticks());
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: return answer<uint64_t>(result, kTicksPerSecond);
    default: return answer(result, false);
  }
}

Status hsa_system_extension_supported(uint16_t, uint16_t, uint16_t, bool* result) {
  return answer(result, false);
}

Status hsa_agent_extension_supported(uint16_t, hsa_agent_t, uint16_t, uint16_t, bool* result) {
  return answer(result, false);
}

Status hsa_system_get_major_extension_table(uint16_t, uint16_t, size_t bytes, void* table) {
  std::memset(table, 0, bytes);
  return kOk;
}

Status hsa_iterate_agents(Status (*visit)(hsa_agent_t, void*), void* data) {
  for (Agent agent : {kHost, kGpu}) {
    if (Status status = visit({agent}, data)) return status;
  }
  return kOk;
}

Status hsa_agent_iterate_isas(hsa_agent_t, Status (*visit)(hsa_isa_t, void*), void* data) {
  return visit(handle_of<hsa_isa_t>(&state.card), data);
}

Status hsa_isa_get_info_alt(hsa_isa_t, hsa_isa_info_t what, void* result) {
  const std::string target = "amdgcn-amd-amdhsa--" + state.card.isa;
  if (what == HSA_ISA_INFO_NAME) return answer_text(result, target);
  return answer<uint32_t>(result, target.size() + 1);
}

Status hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t what, void* result) {
  const Card& card = state.card;
  switch (static_cast<int>(what)) {
    case HSA_AGENT_INFO_DEVICE:
      return answer(result, agent.handle == kGpu ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
    case HSA_AGENT_INFO_NAME: return answer_text(result, card.isa.substr(0, card.isa.find(':')));
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return answer_text(result, "Stub GPU");
    case HSA_AMD_AGENT_INFO_UUID: return answer_text(result, "GPU-0000000000000001");
    case HSA_AGENT_INFO_VERSION_MAJOR:
    case HSA_AGENT_INFO_VERSION_MINOR: return answer<uint16_t>(result, 1);
    case HSA_AGENT_INFO_EXTENSIONS: return answer(result, std::array<uint8_t, 128>{});

    // HIP's occupancy, and with it the largest cooperative grid, follows from these.
    case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES: return answer(result, card.can_cooperate);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT: return answer(result, card.compute_units);
    case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU: return answer(result, card.is_cdna() ? 4u : 2u);
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: return answer(result, 32u);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE: return answer(result, card.is_cdna() ? 64u : 32u);
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE: return answer(result, 1024u);
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM:
      return answer(result, std::array<uint16_t, 3>{1024, 1024, 1024});

    case HSA_AGENT_INFO_QUEUE_MAX_SIZE: return answer(result, 1u << 14);
    case HSA_AGENT_INFO_CACHE_SIZE: return answer(result, std::array{1u << 15, 1u << 22, 0u, 0u});
    case HSA_AMD_AGENT_INFO_CACHELINE_SIZE: return answer(result, 128u);
    case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY: return answer(result, 1000u);
    case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY: return answer(result, kTicksPerSecond);
    case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG: return answer(result, 2u);
    case HSA_AMD_AGENT_INFO_MEMORY_AVAIL: return answer(result, kMemoryBytes - stub_vram_bytes());
    case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES: return answer<uint64_t>(result, 0);
    case HSA_AMD_AGENT_INFO_HDP_FLUSH: return answer(result, hsa_amd_hdp_flush_t{});
    case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS: return answer(result, false);
    default: return answer(result, 0u);
  }
}

// Memory.

Status hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
                                          Status (*visit)(hsa_amd_memory_pool_t, void*), void* data) {
  for (Pool pool : {kFineGrained, kKernelArguments, kCoarseGrained, kVram, kLds}) {
    if ((pool >= kVram) != (agent.handle == kGpu)) continue;
    if (Status status = visit({pool}, data)) return status;
  }
  return kOk;
}

Status hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t what,
                                    void* result) {
  uint32_t flags = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
  if (pool.handle <= kKernelArguments) flags = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
  if (pool.handle == kKernelArguments) flags |= HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT;
  const bool is_lds = pool.handle == kLds;
  switch (what) {
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: return answer(result, flags);
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      return answer(result, is_lds ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_SIZE: return answer<size_t>(result, is_lds ? 65536 : kMemoryBytes);
    default: return answer<size_t>(result, 4096);  // granules and alignments
  }
}

Status hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                          hsa_amd_agent_memory_pool_info_t what, void* result) {
  hsa_amd_memory_pool_link_info_t link{};
  link.atomic_support_64bit = true;
  switch (what) {
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO: return answer(result, link);
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS: return answer(result, 1u);
    default:
      return answer(result, agent.handle == kHost && pool.handle == kVram
                                ? HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED
                                : HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT);
  }
}

Status hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t bytes, uint32_t, void** result) {
  // Each allocation is a mapping, so that a kernel that outlives its memory faults.
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  if (pool.handle == kVram) std::memset(start, 0xFF, std::min<size_t>(bytes, 1 << 24));
  std::lock_guard lock(state.mutex);
  state.allocations[static_cast<char*>(start)] = {bytes, static_cast<Pool>(pool.handle)};
  return answer(result, start);
}

Status hsa_amd_memory_pool_free(void* start) {
  std::lock_guard lock(state.mutex);
  const auto entry = state.allocations.extract(static_cast<char*>(start));
  if (entry.empty()) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  munmap(start, entry.mapped().bytes);
  return kOk;
}

Status hsa_amd_pointer_info(const void* address, hsa_amd_pointer_info_t* info, void* (*)(size_t),
                            uint32_t*, hsa_agent_t**) {
  std::lock_guard lock(state.mutex);
  info->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  for (const auto& [start, allocation] : state.allocations) {
    if (address < start || address >= start + allocation.bytes) continue;
    info->type = HSA_EXT_POINTER_TYPE_HSA;
    info->hostBaseAddress = info->agentBaseAddress = const_cast<char*>(start);
    info->sizeInBytes = allocation.bytes;
    info->agentOwner = {allocation.pool == kVram ? kGpu : kHost};
  }
  return kOk;
}

Status hsa_amd_memory_lock_to_pool(void* start, size_t, hsa_agent_t*, int, hsa_amd_memory_pool_t,
                                   uint32_t, void** result) {
  return answer(result, start);
}

Status hsa_amd_memory_unlock(void*) { return kOk; }
Status hsa_amd_agents_allow_access(uint32_t, const hsa_agent_t*, const uint32_t*, const void*) {
  return kOk;
}

Status hsa_memory_copy(void* destination, const void* source, size_t bytes) {
  std::memcpy(destination, source, bytes);
  return kOk;
}

Status hsa_amd_memory_async_copy(void* destination, hsa_agent_t, const void* source, hsa_agent_t,
                                 size_t bytes, uint32_t count, const hsa_signal_t* dependencies,
                                 hsa_signal_t done) {
  submit([=, awaited = std::vector(dependencies, dependencies + count)] {
    if (!std::ranges::all_of(awaited, is_clear)) return false;
    const uint64_t start = ticks();
    std::memcpy(destination, source, bytes);
    complete(done, start);
    return true;
  });
  return kOk;
}

Status hsa_amd_memory_async_copy_on_engine(void* destination, hsa_agent_t to, const void* source,
                                           hsa_agent_t from, size_t bytes, uint32_t count,
                                           const hsa_signal_t* dependencies, hsa_signal_t done,
                                           hsa_amd_sdma_engine_id_t, bool) {
  return hsa_amd_memory_async_copy(destination, to, source, from, bytes, count, dependencies, done);
}

Status hsa_amd_memory_copy_engine_status(hsa_agent_t, hsa_agent_t, uint32_t* free_engines) {
  return answer<uint32_t>(free_engines, HSA_AMD_SDMA_ENGINE_0 | HSA_AMD_SDMA_ENGINE_1);
}

// Signals. Like queues and symbols, they are never freed, so the device thread needs no care.

Status hsa_signal_create(Value initial, uint32_t, const hsa_agent_t*, hsa_signal_t* result) {
  *result = handle_of<hsa_signal_t>(new amd_signal_t{});
  fields(*result).kind = AMD_SIGNAL_KIND_USER;
  value_of(*result) = initial;
  return kOk;
}

Status hsa_amd_signal_create(Value initial, uint32_t, const hsa_agent_t*, uint64_t, hsa_signal_t* result) {
  return hsa_signal_create(initial, 0, nullptr, result);
}

Status hsa_signal_destroy(hsa_signal_t) { return kOk; }
Value hsa_signal_load_relaxed(hsa_signal_t signal) { return value_of(signal); }
void hsa_signal_add_relaxed(hsa_signal_t signal, Value value) { value_of(signal) += value; }
void hsa_signal_subtract_relaxed(hsa_signal_t signal, Value value) { value_of(signal) -= value; }
void hsa_signal_silent_store_relaxed(hsa_signal_t signal, Value value) { value_of(signal) = value; }

void hsa_signal_store_relaxed(hsa_signal_t signal, Value value) {
  if (fields(signal).kind == AMD_SIGNAL_KIND_DOORBELL) {
    queue_of(&fields(signal).queue_ptr->hsa_queue).submitted = value + 1;
  } else {
    value_of(signal) = value;
  }
}

void hsa_signal_store_screlease(hsa_signal_t signal, Value value) {
  hsa_signal_store_relaxed(signal, value);
}

Value hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition, Value other,
                                uint64_t patience, hsa_wait_state_t) {
  const uint64_t start = ticks();
  while (!satisfies(signal, condition, other) && ticks() - start < patience) {
    std::this_thread::sleep_for(kPollInterval);
  }
  return value_of(signal);
}

Status hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition, Value other,
                                    hsa_amd_signal_handler handler, void* data) {
  // A handler may take HIP's locks, whose holder may be waiting for the device thread.
  std::thread([=] {
    while (handler(hsa_signal_wait_scacquire(signal, condition, other, UINT64_MAX, {}), data)) {
    }
  }).detach();
  return kOk;
}

Status hsa_amd_profiling_set_profiler_enabled(hsa_queue_t*, int) { return kOk; }
Status hsa_amd_profiling_async_copy_enable(bool) { return kOk; }

Status hsa_amd_profiling_get_async_copy_time(hsa_signal_t signal,
                                             hsa_amd_profiling_async_copy_time_t* time) {
  *time = {fields(signal).start_ts, fields(signal).end_ts};
  return kOk;
}

Status hsa_amd_profiling_get_dispatch_time(hsa_agent_t, hsa_signal_t signal,
                                           hsa_amd_profiling_dispatch_time_t* time) {
  *time = {fields(signal).start_ts, fields(signal).end_ts};
  return kOk;
}

// Queues.

Status hsa_queue_create(hsa_agent_t, uint32_t packets, hsa_queue_type32_t type,
                        void (*)(Status, hsa_queue_t*, void*), void*, uint32_t, uint32_t,
                        hsa_queue_t** result) {
  auto* queue = new Queue;
  queue->ring.resize(packets, Dispatch{.header = HSA_PACKET_TYPE_INVALID});
  hsa_queue_t& shown = queue->descriptor.hsa_queue;
  shown.type = type;
  shown.size = packets;
  shown.base_address = queue->ring.data();
  hsa_signal_create(0, 0, nullptr, &shown.doorbell_signal);
  fields(shown.doorbell_signal).kind = AMD_SIGNAL_KIND_DOORBELL;
  fields(shown.doorbell_signal).queue_ptr = &queue->descriptor;
  submit([queue] {
    advance(*queue);
    return false;
  });
  return answer(result, &shown);
}

Status hsa_queue_destroy(hsa_queue_t*) { return kOk; }
Status hsa_amd_queue_set_priority(hsa_queue_t*, hsa_amd_queue_priority_t) { return kOk; }
uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* queue) { return queue_of(queue).read; }
uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* queue) { return queue_of(queue).read; }
uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* queue) { return queue_of(queue).written; }

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* queue, uint64_t count) {
  return queue_of(queue).written.fetch_add(count);
}

// Code. HIP itself reads a code object's metadata, so a kernel is no more than its name here.

Status hsa_code_object_reader_create_from_memory(const void*, size_t, hsa_code_object_reader_t* result) {
  return answer(result, handle_of<hsa_code_object_reader_t>(&state));
}

Status hsa_executable_create_alt(hsa_profile_t, hsa_default_float_rounding_mode_t, const char*,
                                 hsa_executable_t* result) {
  return answer(result, handle_of<hsa_executable_t>(&state));
}

Status hsa_executable_load_agent_code_object(hsa_executable_t, hsa_agent_t, hsa_code_object_reader_t,
                                             const char*, hsa_loaded_code_object_t*) {
  return kOk;
}

Status hsa_code_object_reader_destroy(hsa_code_object_reader_t) { return kOk; }
Status hsa_executable_freeze(hsa_executable_t, const char*) { return kOk; }
Status hsa_executable_destroy(hsa_executable_t) { return kOk; }

Status hsa_executable_iterate_symbols(hsa_executable_t,
                                      Status (*)(hsa_executable_t, hsa_executable_symbol_t, void*), void*) {
  return kOk;
}

Status hsa_executable_get_symbol_by_name(hsa_executable_t, const char* descriptor, const hsa_agent_t*,
                                         hsa_executable_symbol_t* result) {
  std::string_view name = descriptor;
  if (!name.ends_with(".kd")) return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
  name.remove_suffix(std::strlen(".kd"));
  return answer(result, handle_of<hsa_executable_symbol_t>(new std::string(name)));
}

Status hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol, hsa_executable_symbol_info_t what,
                                      void* result) {
  if (what == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT) return answer(result, symbol.handle);
  return answer(result, false);
}

}  // extern "C"
