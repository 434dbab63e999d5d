// bcryptprimitives.dll, for a Wine that lacks it. Rust's standard library imports this function.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T len) {
    return len <= MAXDWORD && RtlGenRandom(bytes, (ULONG)len);
}
