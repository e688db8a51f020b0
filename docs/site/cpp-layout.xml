<!-- The tabs of the C++ reference. Doxygen lays out all else as it does by default. -->
<doxygenlayout version="1.0">
  <navindex>
    <tab type="user" url="../../index.html" title="Manual"/>
    <tab type="user" url="../cpp.html" title="All names"/>
    <tab type="namespacelist" visible="yes" title="Namespaces"/>
    <tab type="classlist" visible="yes" title="Classes"/>
    <tab type="filelist" visible="yes" title="Headers"/>
  </navindex>
</doxygenlayout>
