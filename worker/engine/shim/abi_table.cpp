// Describes the headers' declarations as the compiler sees them. abi.py reads the description.

#include "shim.h"

#include <cstddef>
#include <string>
#include <type_traits>

namespace {

template <typename Function> struct signature;

// Name a type by what matters in a call or a layout. `describe_type` in abi.py does the same.
template <typename T> std::string describe() {
    if constexpr (std::is_void_v<T>) {
        return "void";
    } else if constexpr (std::is_pointer_v<T>) {
        using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
        if constexpr (std::is_function_v<Target>) {
            return signature<Target>::text() + "*";
        } else if constexpr (std::is_arithmetic_v<Target> || std::is_enum_v<Target>) {
            return describe<Target>() + "*";
        } else {
            return "pointer";
        }
    } else if constexpr (std::is_array_v<T>) {
        return describe<std::remove_extent_t<T>>() + "[" + std::to_string(std::extent_v<T>) + "]";
    } else if constexpr (std::is_same_v<std::remove_cv_t<T>, bool>) {
        return "bool";
    } else if constexpr (std::is_floating_point_v<T>) {
        return "float" + std::to_string(8 * sizeof(T));
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
        return "int" + std::to_string(8 * sizeof(T));
    } else {
        return "struct" + std::to_string(sizeof(T));
    }
}

template <typename Function> struct signature {
    static std::string text() { return "variadic"; }
};

template <typename Result, typename... Arguments> struct signature<Result(Arguments...)> {
    static std::string text() {
        const std::string arguments = (std::string() + ... + ("," + describe<Arguments>()));
        return describe<Result>() + "(" + (arguments.empty() ? "" : arguments.substr(1)) + ")";
    }
};

struct row {
    const char * name;
    long long number;
    std::string (*type)();
};

#define FUNCTION(name) {"function " #name, 0, signature<decltype(name)>::text},
#define STRUCT(name) {"struct " #name, sizeof(struct name), describe<void>},
#define FIELD(owner, name) \
    {"field " #owner "." #name, offsetof(struct owner, name), describe<decltype(owner::name)>},
#define CONSTANT(name) {"constant " #name, name, describe<void>},

const row rows[] = {
#include "abi_table.inc"
    CONSTANT(LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)  // a macro, which the preprocessor has removed
};

}  // namespace

const char * slotpool_abi_table(void) {
    static const std::string table = [] {
        std::string text;
        for (const row & each : rows) {
            text += each.name + (" " + std::to_string(each.number)) + " " + each.type() + "\n";
        }
        return text;
    }();
    return table.c_str();
}
