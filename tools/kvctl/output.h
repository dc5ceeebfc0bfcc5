// Prints results in one of three styles: JSON; aligned with human sizes, at a terminal; or else tab-separated.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kvctl {

enum class Style : uint8_t { kJson, kTerminal, kPlain };

// A number's unit follows from its name: "size" and "bytes_*" are bytes, and "*_ms" is milliseconds.
struct Field {
  std::string name;
  std::variant<uint64_t, double, bool, std::string> value;
};
using Record = std::vector<Field>;

// One line a field.
void print_record(Style style, const Record& record);

// One line a row, or {"name": [rows]}. Rows are made on demand, since there may be millions, and have the same fields.
void print_table(Style style, std::string_view name, size_t rows, const std::function<Record(size_t)>& make_row);

// Says that a change was made: the record as JSON, the sentence at a terminal, and nothing into a pipe.
void confirm(Style style, const Record& record, std::string_view sentence);

// One line on standard error, with control characters and bytes that are not UTF-8 escaped.
void print_error(std::string_view message);

// Such as "1 object" and "2 objects".
std::string count_of(uint64_t count, std::string_view noun);

}  // namespace kvctl
