/* Lets a test drive a C process, which has no Python in it to confuse the sanitizers.

   A request is a line: `address NAME`, `call NAME` and six integers, `peek ADDRESS BYTES`, or `poke
   ADDRESS BYTES` and that data. If REMOTE_GPU is set, this also starts test/hip's stub, and has the
   test run each kernel: it sends a line on a second channel, and serves requests until `done`. */

#define _GNU_SOURCE

#include <dlfcn.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

static FILE *from_test, *to_test;

static void *find(const char *name) {
  void *address = dlsym(RTLD_DEFAULT, name);
  if (!address) abort();
  return address;
}

static void serve(FILE *in, FILE *out) {
  char line[512], name[256];
  int64_t a[6];
  void *at;
  size_t bytes;
  while (fgets(line, sizeof line, in) && strcmp(line, "done\n")) {
    if (sscanf(line, "address %255s", name) == 1) {
      fprintf(out, "%" PRIdPTR "\n", (intptr_t)find(name));
    } else if (sscanf(line, "call %255s %ld %ld %ld %ld %ld %ld", name, a, a + 1, a + 2, a + 3,
                      a + 4, a + 5) == 7) {
      function *callee = (function *)(intptr_t)find(name);
      fprintf(out, "%" PRId64 "\n", callee(a[0], a[1], a[2], a[3], a[4], a[5]));
    } else if (sscanf(line, "peek %p %zu", &at, &bytes) == 2) {
      fwrite(at, 1, bytes, out);
    } else if (sscanf(line, "poke %p %zu", &at, &bytes) == 2 && fread(at, 1, bytes, in) == bytes) {
      fputs("0\n", out);
    } else {
      abort();
    }
    fflush(out);
  }
}

static void run_kernel(const char *name, const void *packet, bool is_cooperative) {
  fprintf(to_test, "%s %" PRIdPTR " %d\n", name, (intptr_t)packet, is_cooperative);
  fflush(to_test);
  serve(from_test, to_test);
}

__attribute__((constructor)) static void start_gpu(void) {
  static char isa[64];
  const char *gpu = getenv("REMOTE_GPU");
  int in, out, units;
  if (!gpu || sscanf(gpu, "%d %d %63s %d", &in, &out, isa, &units) != 4) return;
  from_test = fdopen(in, "r");
  to_test = fdopen(out, "w");
  function *install = (function *)(intptr_t)find("stub_install");
  install((intptr_t)isa, units, true, (intptr_t)run_kernel, 0, 0);
}

int main(void) { serve(stdin, stdout); }
