// Keys as people type and read them: the text itself, or "hex:" and two digits a byte.
#pragma once

#include <kvside.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvctl {

std::string decode_hex(std::string_view digits);

// Throws KVS_INVALID for bad hex, and for a key or a list of keys past the limits.
std::vector<std::string> parse_keys(std::span<const std::string> texts);

// A form without blanks, quotes or control characters that parse_keys() reads back.
std::string show_key(std::string_view key);

// The result borrows from keys.
std::vector<kvs_bytes> as_bytes(std::span<const std::string> keys);

}  // namespace kvctl
