"""The C library's threads, locks and conditions, and the way to the kernel's calls that it does not wrap."""

from posix.time cimport timespec


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, const void* attributes, void* (*start)(void*) noexcept nogil, void* argument)
    int pthread_join(pthread_t thread, void** result)
    int pthread_detach(pthread_t thread)
    int pthread_setname_np(pthread_t thread, const char* name)

    ctypedef struct cpu_set_t:
        pass
    void CPU_ZERO(cpu_set_t* cpus)
    void CPU_SET(int cpu, cpu_set_t* cpus)
    int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t* cpus)

    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t* mutex, const void* attributes)
    int lock "pthread_mutex_lock"(pthread_mutex_t* mutex)
    int unlock "pthread_mutex_unlock"(pthread_mutex_t* mutex)

    ctypedef struct pthread_cond_t:
        pass
    ctypedef struct pthread_condattr_t:
        pass
    int pthread_condattr_init(pthread_condattr_t* attributes)
    int pthread_condattr_setclock(pthread_condattr_t* attributes, int clock)
    int pthread_cond_init(pthread_cond_t* condition, const pthread_condattr_t* attributes)
    int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex, const timespec* deadline)
    int sleep_on "pthread_cond_wait"(pthread_cond_t* condition, pthread_mutex_t* mutex)
    int wake_one "pthread_cond_signal"(pthread_cond_t* condition)
    int wake_all "pthread_cond_broadcast"(pthread_cond_t* condition)

cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_futex
        SYS_sched_getattr
        SYS_sched_setattr
    long syscall(long number, ...)
