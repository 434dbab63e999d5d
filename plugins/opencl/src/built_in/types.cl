// One family of element types, whose members are told apart by their codes at run time:
//   Math, MATH_BYTES  the type of arithmetic, and its size; unsigned for integers, so they wrap
//   get, put          read and write an element of an array
//   from_bits         the element at the start of eight bytes
//   lowest, exceeds   the order of a maximum
typedef __global char *Array;
#define AS(type, array) ((__global type *)(array))

#if defined INTEGERS

#define Math ulong
#define MATH_BYTES 8

HB_FN Math get(Array from, i64 index, u32 type) {
    switch (type) {
    case I8: return AS(i8, from)[index];
    case U8: return AS(u8, from)[index];
    case I16: return AS(i16, from)[index];
    case U16: return AS(u16, from)[index];
    case I32: return AS(i32, from)[index];
    case U32: return AS(u32, from)[index];
    default: return AS(u64, from)[index];
    }
}

HB_FN void put(Array to, i64 index, u32 type, Math value) {
    switch (type) {
    case I8: case U8: AS(u8, to)[index] = (u8)value; break;
    case I16: case U16: AS(u16, to)[index] = (u16)value; break;
    case I32: case U32: AS(u32, to)[index] = (u32)value; break;
    default: AS(u64, to)[index] = value;
    }
}

// It is only ever a factor, so the bits above the type's own never reach a stored result.
HB_FN Math from_bits(u64 bits, u32 type) { return bits; }
HB_FN Math lowest(u32 type) { return type == U64 ? 0 : (u64)1 << 63; }
HB_FN bool exceeds(Math a, Math b, u32 type) { return (a ^ lowest(type)) > (b ^ lowest(type)); }

#else

#if defined DOUBLES
#define Math double
#define MATH_BYTES 8
#else
#define Math float
#define MATH_BYTES 4
#endif

HB_FN Math get(Array from, i64 index, u32 type) {
#if defined HALVES
    // Every device stores f16, whether or not it computes in it.
    if (type == F16) return vload_half(index, AS(half, from));
    if (type == BF16) return hb_from_bf16(AS(u16, from)[index]);
#endif
    return AS(Math, from)[index];
}

HB_FN void put(Array to, i64 index, u32 type, Math value) {
#if defined HALVES
    if (type == F16)
        vstore_half_rte(value, index, AS(half, to));
    else if (type == BF16)
        AS(u16, to)[index] = hb_to_bf16(value);
    else
#endif
        AS(Math, to)[index] = value;
}

HB_FN Math from_bits(u64 bits, u32 type) {
#if defined DOUBLES
    return as_double(bits);
#elif defined HALVES
    return type == F16 ? hb_from_f16((u16)bits) : hb_from_bf16((u16)bits);
#else
    return hb_float((u32)bits);
#endif
}

HB_FN Math lowest(u32 type) { return -INFINITY; }
HB_FN bool exceeds(Math a, Math b, u32 type) { return (a > b) | (a != a); }

#endif

// A loop that asks for the type at every element gains little from being vectorized or unrolled,
// and would take many times as long to compile.
#if defined INTEGERS || defined HALVES
#define PLAIN _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define PLAIN
#endif

