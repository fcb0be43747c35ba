#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ortweld {

// A fault in a model or in its inputs. The ORT layer turns it into a status.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// A model's text, made short and printable for a message.
inline std::string printable(std::string_view text, size_t limit) {
  std::string shown(text.substr(0, limit));
  for (char& c : shown) {
    if (c < ' ' || c > '~') c = '?';
  }
  return text.size() > limit ? shown + "..." : shown;
}

inline std::string excerpt(std::string_view text) {
  return concat('\'', printable(text, 60), '\'');
}

}  // namespace ortweld
