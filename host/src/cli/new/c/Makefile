CFLAGS ?= -O2 -g -Wall -Wextra -Wno-unused-parameter

# Only the entry point is exported, and a missing function is an error now, not at loading.
# MinGW does both unasked.
TARGET := $(shell $(CC) -dumpmachine)
ifeq ($(findstring mingw,$(TARGET))$(findstring windows,$(TARGET)),)
PLUGIN = lib@CRATE@.so
SHARED = -shared -fPIC -fvisibility=hidden -Wl,-z,defs
else
PLUGIN = @CRATE@.dll
SHARED = -shared -static-libgcc
endif

$(PLUGIN): @KIND@.c $(wildcard *.h)
	$(CC) -std=c11 $(SHARED) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ @KIND@.c $(LDLIBS)

.PHONY: clean
clean:
	rm -f $(PLUGIN)
