#include "kvctl/keys.h"

#include <algorithm>
#include <boost/algorithm/hex.hpp>

#include "base/error.h"

namespace kvctl {
namespace {

using kvside::Error;

constexpr std::string_view kHexPrefix = "hex:";

}  // namespace

std::string decode_hex(std::string_view digits) {
  try {
    return boost::algorithm::unhex(std::string(digits));
  } catch (const boost::algorithm::hex_decode_error&) {
    throw Error(KVS_INVALID, "hex:{:.130} is not hexadecimal with two digits a byte", digits);
  }
}

std::vector<std::string> parse_keys(std::span<const std::string> texts) {
  if (texts.size() > KVS_KEYS_MAX) {
    throw Error(KVS_INVALID, "{} keys are over the limit of {} keys a request", texts.size(), KVS_KEYS_MAX);
  }
  std::vector<std::string> keys;
  for (const std::string& text : texts) {
    keys.push_back(text.starts_with(kHexPrefix) ? decode_hex(text.substr(kHexPrefix.size())) : text);
    if (keys.back().empty() || keys.back().size() > KVS_KEY_BYTES_MAX) {
      throw Error(KVS_INVALID, "key {} has {} bytes, and a key takes 1 to {}", keys.size(), keys.back().size(),
                  KVS_KEY_BYTES_MAX);
    }
  }
  return keys;
}

std::string show_key(std::string_view key) {
  const auto plain = [](unsigned char c) { return c > ' ' && c <= '~' && c != '"' && c != '\'' && c != '\\'; };
  if (std::ranges::all_of(key, plain) && !key.starts_with(kHexPrefix) && !key.starts_with('-')) return std::string(key);
  return std::string(kHexPrefix) + boost::algorithm::hex_lower(std::string(key));
}

std::vector<kvs_bytes> as_bytes(std::span<const std::string> keys) {
  std::vector<kvs_bytes> views;
  views.reserve(keys.size());
  for (const std::string& key : keys) views.push_back({key.data(), key.size()});
  return views;
}

}  // namespace kvctl
