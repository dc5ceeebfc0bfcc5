/* libkvside-device: copies between the arena and an engine's paged KV tensors, in host or CUDA memory. Plain C99.
 *
 * The rules of kvside.h hold here too, with these additions:
 *  - After a failure, kvs_device_last_error() names the cause.
 *  - No call here asks the sidecar. Loads and saves run on the device's own threads.
 *  - A stream is a cudaStream_t of the device's GPU that is not capturing a graph. With host memory it is ignored.
 *    That of a copy must outlive it, and cannot be cudaStreamPerThread.
 */
#ifndef KVSIDE_DEVICE_H
#define KVSIDE_DEVICE_H

#include "kvside.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One line on this thread's last failed call of this library. Never NULL. */
KVS_API const char* kvs_device_last_error(void);
/* 1 if this library was built with CUDA, otherwise 0. */
KVS_API int kvs_device_has_cuda(void);

/* ---- Describing the engine's memory ---- */

/* Block b has one page in this tensor: page_bytes opaque bytes at data + b * stride_bytes. A layer that keeps K and V
 * apart has two tensors. The layers of a group share their block numbers, and an object is one block of a group: its
 * pages, back to back, in the order in which the tensors were given.
 * A tensor with no data and no blocks is a gap: page_bytes of the object that a load leaves out, such as another rank's
 * heads. A group with a gap cannot be saved. */
typedef struct kvs_tensor {
  void* data;
  size_t stride_bytes;
  size_t page_bytes;
  uint32_t block_count;
  uint32_t layer; /* In the order in which the model runs. The first is 0, and each next the same or one more. */
  uint32_t group; /* From 0, with none left out. */
} kvs_tensor;

/* The tensors are in the memory of the GPU cuda_device, rather than the host's. */
#define KVS_DEVICE_CUDA 1U
/* With CUDA, always copy with the GPU's copy engine, or always with a kernel. By default the direction and the size of
 * the pages decide. */
#define KVS_DEVICE_COPY_ENGINE 2U
#define KVS_DEVICE_COPY_KERNEL 4U

typedef struct kvs_device_options {
  uint32_t struct_size;
  uint32_t flags; /* KVS_DEVICE_* */
  const kvs_tensor* tensors;
  size_t tensor_count;
  uint32_t cuda_device;
  uint32_t copy_threads; /* The most that one copy uses. 0 selects 4 to copy host memory, and 8 to check a load. */
} kvs_device_options;

typedef struct kvs_device kvs_device;

/* The client and the tensors must outlive the device. With CUDA this starts to register the arena, which pins it,
 * and does not wait. On failure *out is NULL. */
KVS_API kvs_status kvs_device_open(kvs_client* client, const kvs_device_options* options, kvs_device** out);
/* Polls the registration of the client's newest arena: KVS_RUNNING, and then KVS_OK or KVS_SYSTEM. A failure is final
 * for that arena, and fails each copy. A copy that starts earlier waits until its own objects are registered, so an
 * engine may prefer to go on uncached. Either pointer may be NULL. With host memory it returns KVS_OK at once. */
KVS_API kvs_status kvs_device_ready(kvs_device* device, size_t* ready_bytes, size_t* arena_bytes);
/* Cancels its copies, except committed saves, and waits for all to end. Their handles stay valid. NULL is allowed. */
KVS_API void kvs_device_close(kvs_device* device);
/* The size of an object of this group, or 0 if there is no such group. */
KVS_API size_t kvs_device_object_bytes(const kvs_device* device, uint32_t group);

/* ---- Loads and saves ---- */

typedef struct kvs_copy kvs_copy;

/* One object of a lease, and the block that it goes to. */
typedef struct kvs_placement {
  uint32_t key;  /* Its key's index in the query. */
  uint32_t rank; /* Its namespace's index in the query. */
  uint32_t group;
  uint32_t block;
} kvs_placement;

/* Starts to copy objects into blocks, layer by layer. If the lease is still pulling from a peer, each object is copied
 * when it has arrived. After KVS_OK the lease belongs to the load, which unlocks it once the stream has passed the
 * copy. A block whose object misses (KVS_NOT_FOUND, or the lease's shortfall) or has another size
 * (KVS_LAYOUT_MISMATCH) is left as it was. Each object is checked against its checksum while it is copied. If that
 * fails, its block is KVS_CORRUPT and holds damaged bytes, and the sidecar has dropped the object, as after
 * kvs_verify(). */
KVS_API kvs_status kvs_load(kvs_device* device, kvs_id lease, const kvs_placement* placements, size_t count,
                            void* stream, kvs_copy** out);

/* Starts to reserve the batch, and to copy blocks[i] of the group for each key i that is not stored yet (the others
 * are KVS_EXISTS, or KVS_DECLINED). Nothing is stored until kvs_copy_commit(). The batch's namespace must outlive the
 * copy. A batch with a parent is reserved only after the save before it has ended, if that one is committed. */
KVS_API kvs_status kvs_save(kvs_device* device, const kvs_batch* batch, uint32_t group, const uint32_t* blocks,
                            void* stream, kvs_copy** out);

#define KVS_NO_BLOCK UINT32_MAX

/* As kvs_load() and kvs_save(), for objects that each hold a run of blocks, back to back. Object i has lengths[i]
 * blocks, or one if lengths is NULL, and `blocks` lists them for one object after the other. A load leaves out those
 * that are KVS_NO_BLOCK, and does not read a placement's own `block`. The copy has one status an object. */
KVS_API kvs_status kvs_load_runs(kvs_device* device, kvs_id lease, const kvs_placement* placements, size_t count,
                                 const uint32_t* lengths, const uint32_t* blocks, void* stream, kvs_copy** out);
KVS_API kvs_status kvs_save_runs(kvs_device* device, const kvs_batch* batch, uint32_t group, const uint32_t* lengths,
                                 const uint32_t* blocks, void* stream, kvs_copy** out);

/* Lets a save store its blocks once they are copied. It does not wait. KVS_INVALID for a load or after a cancel. */
KVS_API kvs_status kvs_copy_commit(kvs_copy* copy);
/* Stops a load, whose remaining blocks fail, or a save, which stores nothing; both with KVS_CANCELLED. It has no effect
 * after a commit. It does not wait: the blocks are in use until the copy has ended. */
KVS_API kvs_status kvs_copy_cancel(kvs_copy* copy);

/* Waits up to wait_ms until the engine may read what a load puts in the layers up to this one, or overwrite what a
 * save takes from them. Returns KVS_OK, also if blocks failed, or KVS_RUNNING. With CUDA the host waits only until the
 * copies are queued, and the engine's stream, given here, is made to wait for them. */
KVS_API kvs_status kvs_copy_wait_layer(kvs_copy* copy, uint32_t layer, void* stream, uint32_t wait_ms);
/* Waits up to wait_ms for the copy to end; 0 polls. Returns KVS_RUNNING if it has not. Otherwise it fills statuses,
 * which is NULL or has one entry a block, and returns the first that is neither KVS_OK nor KVS_EXISTS, or KVS_OK. */
KVS_API kvs_status kvs_copy_wait(kvs_copy* copy, uint32_t wait_ms, kvs_status* statuses);
/* Cancels the copy, waits for it to end, and frees the handle. It must run alone. NULL is allowed. */
KVS_API void kvs_copy_close(kvs_copy* copy);

#ifdef __cplusplus
}
#endif

#endif /* KVSIDE_DEVICE_H */
