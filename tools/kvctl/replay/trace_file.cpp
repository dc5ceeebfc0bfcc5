#include "kvctl/replay/trace_file.h"

#include <unistd.h>
#include <zlib.h>

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kvctl {
namespace {

using kvside::Error;
using nlohmann::json;

// Several times the longest request that can be replayed, so that a file with no line ends cannot fill memory.
constexpr size_t kLineBytesMax = size_t{8} << 20U;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

json parse_json(std::string_view line, size_t number) {
  // The JSON parser would take a NUL for the end of the line.
  if (line.find('\0') != std::string_view::npos) {
    throw Error(KVS_INVALID, "line {}: holds a NUL byte; a trace must be UTF-8 text", number);
  }
  try {
    return json::parse(line);
  } catch (const json::parse_error& error) {
    throw Error(KVS_INVALID, "line {}: not valid JSON at column {}; each request takes one line", number, error.byte);
  } catch (const json::out_of_range&) {
    throw Error(KVS_INVALID, "line {}: a number is too large", number);
  }
}

std::vector<uint64_t> blocks_of(const json& request, size_t number) {
  const auto ids = request.find("hash_ids");
  if (ids == request.end() || !ids->is_array()) {
    throw Error(KVS_INVALID, R"(line {}: expected an object with a "hash_ids" array)", number);
  }
  if (ids->size() > KVS_KEYS_MAX) {
    throw Error(KVS_INVALID, "line {}: {} blocks are over the limit of {} keys a request", number, ids->size(),
                KVS_KEYS_MAX);
  }
  std::vector<uint64_t> blocks;
  blocks.reserve(ids->size());
  for (const json& id : *ids) {
    if (!id.is_number_unsigned()) {
      throw Error(KVS_INVALID, "line {}: hash_ids[{}] is not an integer from 0 to 2^64 - 1", number, blocks.size());
    }
    blocks.push_back(id.get<uint64_t>());
  }
  return blocks;
}

std::string session_of(const json& request, size_t number) {
  const auto session = request.find("session");
  if (session == request.end() || !(session->is_string() || session->is_number_integer()))
    throw Error(KVS_INVALID, R"(line {}: --route session needs a "session" that is text or an integer)", number);
  return session->dump();
}

// zlib passes a file that is not compressed through as it is.
class Unzipped final : public std::streambuf {
 public:
  explicit Unzipped(gzFile file) : file_(file, gzclose) {}

 private:
  int_type underflow() override {
    const int count = gzread(file_.get(), buffer_.data(), buffer_.size());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) throw Error(KVS_INVALID, "{}", std::generic_category().message(errno));
    if (status != Z_OK)
      throw Error(KVS_INVALID, "the gzip data is {}", status == Z_BUF_ERROR ? "cut short" : "damaged");
    setg(buffer_.data(), buffer_.data(), buffer_.data() + count);
    return count != 0 ? traits_type::to_int_type(buffer_[0]) : traits_type::eof();
  }

  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  std::array<char, 65536> buffer_{};
};

}  // namespace

Trace parse_trace(std::istream& input, std::vector<size_t>* sessions) {
  Trace trace;
  std::map<std::string, size_t> numbers;
  // Not a vector, whose zeroing would cost more than parsing a short trace.
  const auto buffer = std::make_unique_for_overwrite<std::array<char, kLineBytesMax + 1>>();
  size_t number = 1;
  for (; input.getline(buffer->data(), kLineBytesMax + 1); ++number) {
    std::string_view line(buffer->data(), input.gcount() - (input.eof() ? 0 : 1));
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const json request = parse_json(line, number);
    trace.push_back(blocks_of(request, number));
    if (sessions != nullptr)
      sessions->push_back(numbers.emplace(session_of(request, number), numbers.size()).first->second);
  }
  if (!input.eof()) throw Error(KVS_INVALID, "line {}: longer than the limit of {} MiB", number, kLineBytesMax >> 20U);
  return trace;
}

Trace read_trace(const std::string& path, std::vector<size_t>* sessions) {
  gzFile file = path != "-" ? gzopen(path.c_str(), "rb") : gzdopen(dup(STDIN_FILENO), "rb");
  if (file == nullptr) throw Error(KVS_INVALID, "cannot open {}: {}", path, std::generic_category().message(errno));
  Unzipped text(file);
  std::istream input(&text);
  input.exceptions(std::ios::badbit);
  try {
    return parse_trace(input, sessions);
  } catch (const Error& error) {
    throw Error(error.status(), "{}: {}", path != "-" ? path : "standard input", error.what());
  }
}

void write_trace(const Trace& trace, std::ostream& output) {
  for (const auto& request : trace) output << json{{"hash_ids", request}} << '\n';
}

}  // namespace kvctl
