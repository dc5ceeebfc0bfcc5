/* What an engine does with each prompt: lock the cached prefix, read it in place, compute the rest, store that.
 *
 *   cc -std=c99 prefix_cache.c $(pkg-config --cflags --libs kvside) -o prefix_cache
 *   ./prefix_cache [DIR]
 */
#include <kvside.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_TOKENS = 16, CHUNKS_MAX = 8, BYTES_PER_TOKEN = 1024, CHUNK_BYTES = CHUNK_TOKENS * BYTES_PER_TOKEN };

/* An engine would treat a failure as a miss, and carry on. */
static void check(kvs_status status) {
  if (status == KVS_OK) return;
  (void)fprintf(stderr, "prefix_cache: %s: %s\n", kvs_status_name(status), kvs_last_error());
  exit(EXIT_FAILURE); /* NOLINT(concurrency-mt-unsafe) */
}

/* Stands for the model. */
static void compute_chunk(const uint32_t* tokens, size_t chunk, unsigned char* out) {
  for (size_t i = 0; i < CHUNK_BYTES; ++i) out[i] = (unsigned char)tokens[chunk * CHUNK_TOKENS + i / BYTES_PER_TOKEN];
}

/* Returns how many leading chunks were cached, on this node or on a peer. */
static size_t load_prefix(kvs_client* client, const kvs_query* query, const uint32_t* tokens) {
  kvs_id lease = 0;
  check(kvs_lock(client, query, &lease));
  /* The task ends by its own deadline, so this wait needs none. */
  kvs_lock_result result = {.struct_size = sizeof result};
  check(kvs_result(client, lease, KVS_ALL, UINT32_MAX, &result));

  for (size_t chunk = 0; chunk < result.hits; ++chunk) {
    /* The pointer is into shared memory, and good until the unlock. An engine would copy from it to its GPU. */
    const kvs_object* object = &result.objects[chunk];
    unsigned char expected[CHUNK_BYTES];
    compute_chunk(tokens, chunk, expected);
    if (object->size != CHUNK_BYTES || memcmp(object->data, expected, CHUNK_BYTES) != 0) abort();
  }
  check(kvs_unlock(client, lease));
  return result.hits;
}

/* Computes the chunks from `first` on straight into shared memory. */
static void store_rest(kvs_client* client, const kvs_query* query, const uint32_t* tokens, size_t first) {
  kvs_batch batch = {.struct_size = sizeof batch,
                     .space = query->spaces[0],
                     .keys = query->keys + first,
                     .key_count = query->key_count - first};
  if (first > 0) batch.parent = query->keys[first - 1];
  size_t sizes[CHUNKS_MAX];
  for (size_t i = 0; i < batch.key_count; ++i) sizes[i] = CHUNK_BYTES;

  kvs_slot slots[CHUNKS_MAX];
  kvs_id reservation = 0;
  check(kvs_reserve(client, &batch, sizes, slots, &reservation));
  for (size_t i = 0; i < batch.key_count; ++i) {
    /* A slot has no memory if the key is stored already, or if room ran out. */
    if (slots[i].status == KVS_OK) compute_chunk(tokens, first + i, slots[i].data);
  }
  check(kvs_commit(client, reservation, NULL));
}

static void serve(kvs_client* client, kvs_namespace* space, const uint32_t* tokens, size_t token_count) {
  const size_t chunks = token_count / CHUNK_TOKENS;
  uint8_t hashes[CHUNKS_MAX * KVS_DERIVED_KEY_BYTES];
  check(kvs_derive_keys((kvs_bytes){NULL, 0}, tokens, token_count, CHUNK_TOKENS, hashes));
  kvs_bytes keys[CHUNKS_MAX];
  for (size_t i = 0; i < chunks; ++i) keys[i] = (kvs_bytes){hashes + i * KVS_DERIVED_KEY_BYTES, KVS_DERIVED_KEY_BYTES};

  const kvs_query query = {
      .struct_size = sizeof query, .spaces = &space, .space_count = 1, .keys = keys, .key_count = chunks};
  const size_t hits = load_prefix(client, &query, tokens);
  if (hits < chunks) store_rest(client, &query, tokens, hits);
  printf("%zu tokens: %zu chunks cached, %zu computed\n", token_count, hits, chunks - hits);
}

int main(int argc, char** argv) {
  kvs_client* client = NULL;
  check(kvs_connect(argc > 1 ? argv[1] : NULL, NULL, &client));
  kvs_namespace* space = NULL;
  check(kvs_open_namespace(client, "example-model@v1", "u8 chunk=16 bytes_per_token=1024", &space));

  uint32_t tokens[CHUNKS_MAX * CHUNK_TOKENS];
  for (uint32_t i = 0; i < CHUNKS_MAX * CHUNK_TOKENS; ++i) tokens[i] = i;
  serve(client, space, tokens, 64);  /* A conversation's first turn. */
  serve(client, space, tokens, 128); /* Its second, which starts with the first. */
  tokens[40] = 1000;
  serve(client, space, tokens, 128); /* The same, with an edit in the third chunk. */

  kvs_close_namespace(space);
  kvs_close(client);
  return EXIT_SUCCESS;
}
