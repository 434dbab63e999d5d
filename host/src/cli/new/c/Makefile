CFLAGS ?= -O2 -g -Wall -Wextra -Wno-unused-parameter

# Only the entry point is exported, and a missing function is an error now, not at loading.
lib@CRATE@.so: backend.c hotbay.h
	$(CC) -std=c11 -shared -fPIC -fvisibility=hidden -Wl,-z,defs $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ backend.c $(LDLIBS)

.PHONY: clean
clean:
	rm -f lib@CRATE@.so
