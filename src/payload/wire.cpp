#include "payload/wire.h"

#include <cstring>

namespace kvside::payload {
namespace {

// Returns whether all of it has come.
bool fill(Connection& connection, void* into, size_t size, size_t& filled) {
  for (size_t received = 1; filled < size && received != 0; filled += received) {
    iovec rest{static_cast<char*>(into) + filled, size - filled};
    received = connection.receive({&rest, 1});
  }
  return filled == size;
}

void put_number(std::string& out, uint64_t number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void put_text(std::string& out, std::string_view text) {
  put_number(out, text.size());
  out += text;
}

std::string_view take_bytes(std::string_view& data, uint64_t size) {
  if (size == 0 || size > data.size()) throw Error(KVS_INVALID, "a message is cut short");
  const std::string_view taken = data.substr(0, size);
  data.remove_prefix(size);
  return taken;
}

uint64_t take_number(std::string_view& data) {
  uint64_t number = 0;
  std::memcpy(&number, take_bytes(data, sizeof number).data(), sizeof number);
  return number;
}

std::string take_text(std::string_view& data) { return std::string(take_bytes(data, take_number(data))); }

}  // namespace

void append_message(std::string& out, Header header, std::string_view data) {
  if (header.kind != Header::kBytes) header.data_bytes = data.size();
  out.append(reinterpret_cast<const char*>(&header), sizeof header).append(data);
}

const Header* Inbox::header(Connection& connection) {
  return fill(connection, &header_, sizeof header_, header_bytes_) ? &header_ : nullptr;
}

const std::string* Inbox::data(Connection& connection, size_t most) {
  if (header_.data_bytes > most) throw Error(KVS_INVALID, "a message has {} bytes", header_.data_bytes);
  data_.resize(header_.data_bytes);
  return fill(connection, data_.data(), data_.size(), data_bytes_) ? &data_ : nullptr;
}

void Inbox::pop() {
  header_bytes_ = data_bytes_ = 0;
  std::string().swap(data_);
}

std::string pack_keys(const std::vector<ucx::Key>& keys) {
  std::string data;
  for (const ucx::Key& key : keys) {
    put_number(data, key.arena_address);
    put_text(data, key.worker_address);
    put_text(data, key.rkey);
  }
  return data;
}

std::vector<ucx::Key> unpack_keys(std::string_view data) {
  std::vector<ucx::Key> keys;
  while (!data.empty()) keys.push_back({take_number(data), take_text(data), take_text(data)});
  if (keys.size() > kCardsMax) throw Error(KVS_INVALID, "it names {} cards", keys.size());
  return keys;
}

std::string pack_join(const ucx::Join& join) {
  std::string data;
  put_number(data, join.count);
  put_text(data, join.worker_address);
  return data;
}

ucx::Join unpack_join(std::string_view data) { return {take_number(data), take_text(data)}; }

}  // namespace kvside::payload
