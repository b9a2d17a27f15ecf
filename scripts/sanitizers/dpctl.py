"""Hides the real dpctl, so that tests which need SYCL are skipped, and `auto` finds no Intel GPU."""

raise ImportError("its runtime loads a library with RTLD_DEEPBIND, at which a sanitizer ends the process")
