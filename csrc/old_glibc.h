// What glibc gained in 2.30. CMakeLists.txt includes this everywhere when it builds for an older one, as RHEL 8 has.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

inline pid_t gettid() {
  return static_cast<pid_t>(::syscall(SYS_gettid));
}

inline int tgkill(pid_t pid, pid_t tid, int number) {
  return static_cast<int>(::syscall(SYS_tgkill, pid, tid, number));
}
