// A small library with a manifest and an import, for the fuzzer to start from.

__attribute__((section(".hotbay"), used)) const char manifest[] = "{\"abi\": 1}";

__declspec(dllimport) void Sleep(unsigned milliseconds);

__declspec(dllexport) void rest(void) { Sleep(1); }
