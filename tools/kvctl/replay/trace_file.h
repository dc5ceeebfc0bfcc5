// Traces as files: JSON lines, one request each, with its block ids in "hash_ids".
#pragma once

#include <iosfwd>
#include <string>

#include "kvctl/replay/workloads.h"

namespace kvctl {

// Skips blank lines, byte-order marks and other fields. Throws kvside::Error (KVS_INVALID) with the number of the
// first broken line.
// With `sessions`, each request needs a "session", and gets the number of that in order of first appearance.
Trace parse_trace(std::istream& input, std::vector<size_t>* sessions = nullptr);

// The same for a file, or for standard input if path is "-", with or without gzip. Errors name the file too.
Trace read_trace(const std::string& path, std::vector<size_t>* sessions = nullptr);

void write_trace(const Trace& trace, std::ostream& output);

}  // namespace kvctl
