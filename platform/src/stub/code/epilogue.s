// Ends what prologue.s began.

label end

.set .Lprivate_size, cloison_stub_end - cloison_stub_private
.set .Lmay_fault_size, .Lfaulted - .Lmay_fault
.set .Lleave_size, .Lleave_end - .Lleave
.purgem label
.purgem globals
.purgem host_cpu
.purgem host_clock
.popsection
