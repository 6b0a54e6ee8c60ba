"""What each rank proves on its own device after the warm-up, while no request has blocks.

steps.py      runs the steps on KV, and logs how they ended
order.py      that a layer's own kernel writes bytes in the order that the pool assumes
copies.py     that a save and a load move the bytes that torch sees, and no others
operators.py  that an NPU's operators move and check them rightly too, and are quicker
blocks.py     KV blocks as torch sees them

Two more steps wait until the store has connected. movers/borrowed.py tests the memory
that a store lends, and store/guarded/probe.py the store itself. An engine with one rank may read
its test object from its own memory, so only `kvpool qualify` tests its links.
"""
