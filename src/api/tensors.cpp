#include "anyverbs/connection/tensors.hpp"

#include <array>
#include <unordered_set>

#include "api/failure.hpp"
#include "api/wire.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::array form{std::byte{'T'}, std::byte{1}};
constexpr const char* parsing = "RemoteTensors::parse";

class Writer {
public:
    void put(Bytes more) { bytes.insert(bytes.end(), more.begin(), more.end()); }
    template <class Number>
    void put_number(Number value) {
        bytes.resize(bytes.size() + sizeof value);
        store(&bytes[bytes.size() - sizeof value], value);
    }
    void put_text(const std::string& text) {
        put_number(static_cast<std::uint32_t>(text.size()));
        put(text);
    }

    std::vector<std::byte> bytes;
};

class Reader {
public:
    explicit Reader(Bytes bytes) : left_(bytes) {}

    [[nodiscard]] std::size_t left() const { return left_.size(); }
    Bytes take(std::size_t length) {
        if (length > left_.size())
            fail(parsing, EBADMSG, "the description ends {} bytes too soon", length - left_.size());
        return std::exchange(left_, left_.subspan(length)).first(length);
    }
    template <class Number>
    Number take_number() {
        return load<Number>(take(sizeof(Number)).data());
    }
    std::string take_text() {
        const Bytes text = take(take_number<std::uint32_t>());
        return {reinterpret_cast<const char*>(text.data()), text.size()};
    }

private:
    std::span<const std::byte> left_;
};

}  // namespace

std::string detail::name_of_type(unsigned code, unsigned bits, unsigned lanes) {
    // By DLDataTypeCode. The first six leave the size open.
    constexpr std::array names{"int",
                               "uint",
                               "float",
                               "handle",
                               "bfloat",
                               "complex",
                               "bool",
                               "float8_e3m4",
                               "float8_e4m3",
                               "float8_e4m3b11fnuz",
                               "float8_e4m3fn",
                               "float8_e4m3fnuz",
                               "float8_e5m2",
                               "float8_e5m2fnuz",
                               "float8_e8m0fnu",
                               "float6_e2m3fn",
                               "float6_e3m2fn",
                               "float4_e2m1fn"};
    const std::string name = code >= names.size() ? fmt::format("type{}_{}", code, bits)
                             : code < 6           ? fmt::format("{}{}", names[code], bits)
                                                  : names[code];
    return lanes == 1 ? name : fmt::format("{}_x{}", name, lanes);
}

void detail::throw_about_tensor(const std::string& name, const Error& error) {
    fail(error.call().c_str(), error.code().value(), "tensor {:?}: {}", name, error.cause());
}

void Tensors::add(std::string name, MemoryRegion region, std::string type, std::vector<std::int64_t> shape,
                  std::vector<std::int64_t> strides) {
    constexpr const char* call = "Tensors::add";
    if (places_.contains(name)) fail(call, EINVAL, "there is a tensor {:?} already. Give each its own name", name);
    if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; }))
        fail(call, EINVAL, "tensor {:?} has an axis of negative size", name);
    if (strides.empty()) {
        strides.assign(shape.size(), 1);
        for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
    }
    if (strides.size() != shape.size() ||
        !is_dense<std::int64_t>(shape.data(), strides.data(), static_cast<int>(shape.size()), 1))
        fail(call, EINVAL, "the strides of tensor {:?} do not fill one range of memory. Register a contiguous copy",
             name);
    description_.tensors.push_back(
        {name, std::move(type), std::move(shape), std::move(strides), region.remote(), region.access()});
    regions_.push_back(std::move(region));
    places_.emplace(std::move(name), regions_.size() - 1);
}

std::vector<std::byte> RemoteTensors::serialize() const {
    Writer writer;
    writer.put(form);
    writer.put_number(static_cast<std::uint32_t>(tensors.size()));
    for (const RemoteTensor& tensor : tensors) {
        if (tensor.strides.size() != tensor.shape.size())
            fail("RemoteTensors::serialize", EINVAL, "tensor {:?} needs one stride for each axis", tensor.name);
        writer.put_text(tensor.name);
        writer.put_text(tensor.type);
        writer.put(tensor.memory.serialize());
        writer.put_number(static_cast<std::uint32_t>(tensor.access));
        writer.put_number(static_cast<std::uint32_t>(tensor.shape.size()));
        for (std::size_t axis = 0; axis != tensor.shape.size(); ++axis) {
            writer.put_number(tensor.shape[axis]);
            writer.put_number(tensor.strides[axis]);
        }
    }
    return std::move(writer.bytes);
}

RemoteTensors RemoteTensors::parse(Bytes bytes) {
    Reader reader(bytes);
    if (bytes.size() < form.size() || !std::ranges::equal(reader.take(form.size()), form))
        fail(parsing, EBADMSG, "these {} bytes are not a description of tensors in format 1", bytes.size());
    RemoteTensors result;
    std::unordered_set<std::string> names;
    for (auto count = reader.take_number<std::uint32_t>(); count != 0; --count) {
        RemoteTensor& tensor = result.tensors.emplace_back();
        tensor.name = reader.take_text();
        tensor.type = reader.take_text();
        tensor.memory = RemoteBuffer::parse(reader.take(RemoteBuffer::serialized_size));
        tensor.access = Access{reader.take_number<std::uint32_t>()};
        for (auto axes = reader.take_number<std::uint32_t>(); axes != 0; --axes) {
            tensor.shape.push_back(reader.take_number<std::int64_t>());
            tensor.strides.push_back(reader.take_number<std::int64_t>());
        }
        if (!names.insert(tensor.name).second) fail(parsing, EBADMSG, "it describes tensor {:?} twice", tensor.name);
    }
    if (reader.left() != 0) fail(parsing, EBADMSG, "{} bytes follow the description", reader.left());
    return result;
}

}  // namespace anyverbs
